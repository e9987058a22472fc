//! Checksummed records, one after another in one half of the flash.

use alloc::vec;
use alloc::vec::Vec;

use embedded_storage_async::nor_flash::NorFlash;
use hikyaku_core::Instant;

use super::WriteError;
use super::sectors::{Half, Header, Sectors, checksum, seal, unseal};

type RecordHeader = Header<6>;
const HEADER_LEN: u32 = size_of::<RecordHeader>() as u32;

/// The bit of the length that marks a batch, as opposed to a part of the copy with which a half begins.
const IS_BATCH: u32 = 1 << 31;

/// Where reading goes on.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    address: u32,
    /// The next record's number. A write that seemed to fail may have left a record twice, and it is read once.
    pub serial: u32,
}

pub(super) struct Record {
    /// The cursor from which it is read again.
    pub at: Cursor,
    pub is_batch: bool,
    pub time: Instant,
    pub changes: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Log {
    pub half: Half,
    /// Where the next record is written.
    end: Cursor,
}

impl Log {
    pub fn empty(half: Half) -> Self {
        Self { half, end: Cursor::default() }
    }

    /// A log whose end is not known yet.
    pub fn unread<F: NorFlash>(sectors: &Sectors<F>, half: Half) -> Self {
        Self { half, end: Cursor { address: sectors.end(), serial: u32::MAX } }
    }

    /// Ends the log after its last record and the sectors in use. It goes on in a new sector, since a power cut may have
    /// left words that look blank and cannot be written.
    pub fn end_after<F: NorFlash>(&mut self, last: Cursor, sectors: u32) {
        let body = Sectors::<F>::BODY;
        self.end = Cursor { address: last.address.next_multiple_of(body).max(sectors * body), ..last };
    }

    pub fn end(&self) -> Cursor {
        self.end
    }

    /// The bytes that a record with this many bytes of changes takes.
    pub fn size_of<F: NorFlash>(changes: usize) -> u32 {
        (HEADER_LEN + changes.min(1 << 30) as u32).next_multiple_of(Sectors::<F>::WORD)
    }

    /// The bytes that records can still take.
    pub fn room<F: NorFlash>(&self, sectors: &Sectors<F>) -> u32 {
        sectors.end().saturating_sub(self.end.address)
    }

    /// Adds a record, and returns the cursor from which it is read. If a sector fails, it starts again in the next.
    pub async fn append<F: NorFlash>(
        &mut self,
        sectors: &mut Sectors<F>,
        is_batch: bool,
        time: Instant,
        changes: &[u8],
    ) -> Result<Cursor, WriteError> {
        let (Cursor { address: first, serial }, body) = (self.end, Sectors::<F>::BODY);
        let (size, time) = (Self::size_of::<F>(changes.len()), time.as_millis());
        let len = changes.len() as u32 | if is_batch { IS_BATCH } else { 0 };
        let sum = checksum(serial, changes);
        let header: RecordHeader =
            seal(self.half.generation, [len, serial, time as u32, (time >> 32) as u32, sum, 0]);
        let (mut address, mut error) = (first, WriteError::Full);
        while address + size <= sectors.end() {
            let Err(sector) = sectors.write(self.half, address, [header.as_flattened(), changes]).await
            else {
                self.end = Cursor { address: address + size, serial: serial + 1 };
                return Ok(Cursor { address, serial });
            };
            // The rest of the sector in which it began is given up, so that no word is written twice.
            self.end.address = first.next_multiple_of(body);
            (address, error) = ((sector + 1) * body, WriteError::Flash);
        }
        Err(error)
    }

    /// The next sound record. What is torn or damaged is passed over.
    pub async fn next<F: NorFlash>(&self, sectors: &mut Sectors<F>, cursor: &mut Cursor) -> Option<Record> {
        let body = Sectors::<F>::BODY;
        while cursor.serial < self.end.serial && cursor.address + HEADER_LEN <= self.end.address {
            let (address, mut header) = (cursor.address, RecordHeader::default());
            let header = sectors.read(self.half, address, header.as_flattened_mut()).await.map(|()| header);
            if let Some([len, serial, low, high, sum, _]) =
                header.and_then(|it| unseal(self.half.generation, it))
                && let end = address + Self::size_of::<F>((len & !IS_BATCH) as usize)
                && end <= self.end.address
            {
                let mut changes = vec![0; (len & !IS_BATCH) as usize];
                let is_sound = sectors.read(self.half, address + HEADER_LEN, &mut changes).await.is_some()
                    && checksum(serial, &changes) == sum;
                if is_sound && (cursor.serial..self.end.serial).contains(&serial) {
                    *cursor = Cursor { address: end, serial: serial + 1 };
                    let time = Instant::from_millis(u64::from(high) << 32 | u64::from(low));
                    return Some(Record {
                        at: Cursor { address, serial },
                        is_batch: len & IS_BATCH != 0,
                        time,
                        changes,
                    });
                } else if end / body == address / body {
                    // Beyond this sector its length means nothing, as the next may have been written afresh.
                    cursor.address = end;
                    continue;
                }
            }
            cursor.address = self.first_record_after(sectors, address / body).await?;
        }
        None
    }

    /// The address of the first record that begins in a later sector than this.
    async fn first_record_after<F: NorFlash>(&self, sectors: &mut Sectors<F>, sector: u32) -> Option<u32> {
        let body = Sectors::<F>::BODY;
        for sector in sector + 1..self.end.address.div_ceil(body) {
            if let Ok(Some(header)) = sectors.header(self.half, sector).await
                && header.generation == self.half.generation
                && header.continued < body
            {
                return Some(sector * body + header.continued);
            }
        }
        None
    }
}
