//! The flash as two halves, each one run of bytes that is broken only by its sectors' headers.

use crc::{CRC_32_ISCSI, Crc};
use embassy_futures::yield_now;
use embedded_storage_async::nor_flash::NorFlash;

use super::OpenError;

const MAGIC: u32 = u32::from_le_bytes(*b"HKYF");
const VERSION: u32 = 1;

/// The most bytes in one read or write.
const CHUNK: usize = 256;

/// A read that fails this often is damage. A chip with error correction fails every read of a torn word.
const READ_ATTEMPTS: usize = 3;

/// Some flash controllers work only on aligned memory.
#[repr(align(4))]
struct Chunk([u8; CHUNK]);

pub(super) fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    let mut digest = CRC.digest();
    digest.update(&seed.to_le_bytes());
    digest.update(bytes);
    digest.finalize()
}

/// The header of a sector or a record: little-endian numbers, of which the last is the checksum of the others.
pub(super) type Header<const N: usize> = [[u8; 4]; N];

/// Encodes a header, and fills in its last number.
pub(super) fn seal<const N: usize>(seed: u32, numbers: [u32; N]) -> Header<N> {
    let mut header = numbers.map(u32::to_le_bytes);
    header[N - 1] = checksum(seed, header[..N - 1].as_flattened()).to_le_bytes();
    header
}

pub(super) fn unseal<const N: usize>(seed: u32, header: Header<N>) -> Option<[u32; N]> {
    let numbers = header.map(u32::from_le_bytes);
    (numbers[N - 1] == checksum(seed, header[..N - 1].as_flattened())).then_some(numbers)
}

/// One filling of one half.
#[derive(Clone, Copy)]
pub(super) struct Half {
    pub is_second: bool,
    /// Tells this filling's sectors and records from those that earlier ones have left.
    pub generation: u32,
}

pub(super) struct SectorHeader {
    pub generation: u32,
    /// The bytes still to come of a record that began in an earlier sector.
    pub continued: u32,
}

pub(super) struct Sectors<F> {
    flash: F,
    /// The number of sectors in each half.
    count: u32,
    chunk: Chunk,
}

impl<F: NorFlash> Sectors<F> {
    /// Every read and write is of whole words.
    pub const WORD: u32 = if F::WRITE_SIZE > F::READ_SIZE { F::WRITE_SIZE } else { F::READ_SIZE } as u32;
    const SECTOR: u32 = F::ERASE_SIZE as u32;
    const HEADER: u32 = (size_of::<Header<8>>() as u32).next_multiple_of(Self::WORD);
    /// The bytes of a sector that follow its header. An address counts only these, from the start of a half.
    pub const BODY: u32 = Self::SECTOR - Self::HEADER;

    pub fn new(flash: F) -> Self {
        const {
            assert!(F::WRITE_SIZE.is_power_of_two() && F::READ_SIZE.is_power_of_two());
            assert!(Self::WORD as usize <= CHUNK, "the flash must have words of at most 256 bytes");
            assert!(Self::SECTOR.is_multiple_of(Self::WORD) && Self::BODY >= Self::HEADER);
        }
        let count = flash.capacity().min(1 << 30) as u32 / Self::SECTOR / 2;
        Self { flash, count, chunk: Chunk([0; CHUNK]) }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The address at which a half ends.
    pub fn end(&self) -> u32 {
        self.count * Self::BODY
    }

    fn start_of(&self, half: Half, sector: u32) -> u32 {
        (u32::from(half.is_second) * self.count + sector) * Self::SECTOR
    }

    fn offset_of(&self, half: Half, address: u32) -> u32 {
        self.start_of(half, address / Self::BODY) + Self::HEADER + address % Self::BODY
    }

    /// `None` if the sector has no sound header. It is an error if another format or layout has written it.
    pub async fn header(&mut self, half: Half, sector: u32) -> Result<Option<SectorHeader>, OpenError> {
        let mut header: Header<8> = Default::default();
        let bytes = self.read_chunk(self.start_of(half, sector), Self::HEADER).await;
        bytes.into_iter().flatten().zip(header.as_flattened_mut()).for_each(|(from, to)| *to = *from);
        let Some([MAGIC, version, word, size, count, generation, continued, _]) = unseal(0, header) else {
            return Ok(None);
        };
        if version != VERSION {
            Err(OpenError::UnknownFormat)
        } else if [word, size, count] != [Self::WORD, Self::SECTOR, self.count] {
            Err(OpenError::OtherLayout)
        } else {
            Ok(Some(SectorHeader { generation, continued }))
        }
    }

    async fn read_chunk(&mut self, offset: u32, len: u32) -> Option<&[u8]> {
        let bytes = &mut self.chunk.0[..len as usize];
        for _ in 0..READ_ATTEMPTS {
            if self.flash.read(offset, bytes).await.is_ok() {
                return Some(bytes);
            }
        }
        None
    }

    /// Fills `out` from any address.
    pub async fn read(&mut self, half: Half, mut address: u32, mut out: &mut [u8]) -> Option<()> {
        while !out.is_empty() {
            let skipped = address % Self::WORD;
            let start = address - skipped;
            let len = Self::chunk_len(start, skipped + out.len() as u32);
            let bytes = &self.read_chunk(self.offset_of(half, start), len).await?[skipped as usize..];
            let part = out.split_off_mut(..bytes.len().min(out.len()))?;
            part.copy_from_slice(&bytes[..part.len()]);
            address = start + len;
            if address.is_multiple_of(Self::BODY) {
                // Many drivers never wait, and a long scan would then hold up every other task.
                yield_now().await;
            }
        }
        Some(())
    }

    /// How many of the `wanted` bytes at an address one read or write takes, with their padding.
    fn chunk_len(address: u32, wanted: u32) -> u32 {
        wanted.next_multiple_of(Self::WORD).min(CHUNK as u32).min(Self::BODY - address % Self::BODY)
    }

    /// Writes a record's two parts at the start of a word. Each sector is erased as the record enters it, even if it
    /// looks blank, because an erase that was cut short may look so too.
    ///
    /// The error is the number of the sector that has failed.
    pub async fn write(&mut self, half: Half, start: u32, parts: [&[u8]; 2]) -> Result<(), u32> {
        let end = start + ((parts[0].len() + parts[1].len()) as u32).next_multiple_of(Self::WORD);
        let mut address = start;
        while address < end {
            let sector = address / Self::BODY;
            if address.is_multiple_of(Self::BODY) {
                let (offset, continued) =
                    (self.start_of(half, sector), if address > start { end - address } else { 0 });
                let erased = self.flash.erase(offset, offset + Self::SECTOR).await.ok();
                yield_now().await;
                erased.ok_or(sector)?;
                let header = seal(
                    0,
                    [MAGIC, VERSION, Self::WORD, Self::SECTOR, self.count, half.generation, continued, 0],
                );
                self.write_chunk(offset, Self::HEADER, [header.as_flattened(), &[]], 0)
                    .await
                    .ok_or(sector)?;
            }
            let (offset, len) = (self.offset_of(half, address), Self::chunk_len(address, end - address));
            self.write_chunk(offset, len, parts, (address - start) as usize).await.ok_or(sector)?;
            address += len;
        }
        Ok(())
    }

    /// Writes `len` bytes of the parts after the first `done`, and reads them back, as worn flash may report no error.
    async fn write_chunk(&mut self, offset: u32, len: u32, parts: [&[u8]; 2], done: usize) -> Option<()> {
        let byte =
            |at: usize| *parts[0].get(at).or_else(|| parts[1].get(at - parts[0].len())).unwrap_or(&0xFF);
        let chunk = &mut self.chunk.0[..len as usize];
        chunk.iter_mut().zip(done..).for_each(|(to, at)| *to = byte(at));
        self.flash.write(offset, chunk).await.ok()?;
        let found = self.read_chunk(offset, len).await?;
        found.iter().zip(done..).all(|(found, at)| *found == byte(at)).then_some(())
    }
}
