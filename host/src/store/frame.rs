//! What all the store's files share: a preamble, then checksummed frames, of which the first is a header.

use std::io;
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::clock::Timestamp;
use super::disk::{Disk, File};
use super::name::{Name, UNFINISHED};

/// The version of the format. Files of every earlier version have the same preamble and frames.
pub const VERSION: u32 = 3;
const MAGIC: &[u8; 8] = b"hikyaku\n";
const PREAMBLE_LEN: usize = 16;
/// What comes before a frame's body: its length, a [`check`] of that, and the body's checksum.
const PREFIX_LEN: usize = 12;
/// Where the frames after the header begin.
pub const START: u64 = (PREAMBLE_LEN + PREFIX_LEN + 24) as u64;

/// The bytes that begin a file of any version.
fn preamble(version: u32) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &version.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// A checksum that ties a frame to its file and offset. After damage, a reader searches for the next frame. This
/// keeps it from accepting stale blocks, or a frame that a client has forged inside a payload.
fn check(name: Name, offset: u64, len: u32) -> u32 {
    checksum(checksum(name.salt, &offset.to_le_bytes()), &len.to_le_bytes())
}

fn checksum(initial: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(initial);
    hasher.update(bytes);
    hasher.finalize()
}

/// Numbers as 8 little-endian bytes each.
pub fn words(numbers: impl IntoIterator<Item = u64>) -> impl Iterator<Item = u8> {
    numbers.into_iter().flat_map(u64::to_le_bytes)
}

/// Takes `N` [`words`] from the front.
pub fn take_words<const N: usize>(bytes: &mut impl Buf) -> Option<[u64; N]> {
    (bytes.remaining() >= 8 * N).then(|| std::array::from_fn(|_| bytes.get_u64_le()))
}

/// Appends numbers as unsigned LEB128.
pub fn put_numbers(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    for number in numbers {
        leb128::write::unsigned(out, number).expect("a Vec takes any bytes");
    }
}

/// Takes `N` LEB128 numbers from the front.
pub fn take_numbers<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = leb128::read::unsigned(bytes).ok()?;
    }
    Some(numbers)
}

/// Whether a frame with this body only [fills a page](Writer::end_page).
pub fn is_padding(body: &[u8]) -> bool {
    body.first() == Some(&0)
}

/// A file's first frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    /// That of the last batch before the file was made.
    pub stamp: Timestamp,
    /// In a journal, the synced length of the journal before it. In other files, the highest queue number so far.
    pub mark: u64,
}

/// Appends frames to a file. It must be dropped after any error, because the end of the file is then unknown.
pub struct Writer {
    name: Name,
    file: Box<dyn File>,
    page_bytes: u64,
    /// The length of the file before `buffer`, including `parts`.
    written: u64,
    /// Bytes that are to be written before `buffer`.
    parts: Vec<Bytes>,
    buffer: Vec<u8>,
}

impl Writer {
    /// Begins a file under its unfinished name.
    pub fn create(disk: &dyn Disk, name: Name, header: Header) -> io::Result<Self> {
        let (file, page_bytes) = (disk.create(&name.with(UNFINISHED))?, disk.page_bytes());
        let mut writer =
            Self { name, file, page_bytes, written: 0, parts: vec![], buffer: preamble(VERSION) };
        writer.frame(words([header.stamp.time, header.stamp.wall, header.mark]), vec![]);
        Ok(writer)
    }

    pub fn name(&self) -> Name {
        self.name
    }

    /// The file's length once all its frames are written.
    pub fn len(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    /// Adds a frame whose body is `head` and then `tail`, and is not empty.
    pub fn frame(&mut self, head: impl IntoIterator<Item = u8>, tail: impl Into<Bytes>) {
        /// A tail of this length is written from where it is, and not copied.
        const LONG: usize = 1 << 20;
        let tail = tail.into();
        let (offset, start) = (self.len(), self.buffer.len());
        self.buffer.extend([0; PREFIX_LEN].into_iter().chain(head));
        let (prefix, head) = self.buffer[start..].split_at_mut(PREFIX_LEN);
        let len = u32::try_from(head.len() + tail.len()).expect("a batch is far smaller than 4 GiB");
        let check = check(self.name, offset, len);
        let sum = checksum(checksum(check, head), &tail);
        prefix.copy_from_slice([len, check, sum].map(u32::to_le_bytes).as_flattened());
        if tail.len() < LONG {
            self.buffer.extend_from_slice(&tail);
        } else {
            self.written = self.len() + tail.len() as u64;
            self.parts.extend([std::mem::take(&mut self.buffer).into(), tail]);
        }
    }

    /// Its length without the first page, which even a file that holds nothing has.
    pub fn growth(&self) -> u64 {
        self.len().saturating_sub(self.page_bytes)
    }

    /// Fills the last page with a frame of zeros, before a sync. The system writes whole pages, so an append
    /// would otherwise write that page again, and a power cut could destroy the synced bytes in it.
    /// Returns how many bytes that took.
    pub fn end_page(&mut self) -> u64 {
        let start = self.len();
        if !start.is_multiple_of(self.page_bytes) {
            let body = start + PREFIX_LEN as u64;
            self.frame([], vec![0; ((body + 1).next_multiple_of(self.page_bytes) - body) as usize]);
        }
        self.len() - start
    }

    /// Writes the frames that have been added.
    pub fn write(&mut self) -> io::Result<()> {
        const KEPT_CAPACITY: usize = 2 << 20;
        self.parts.drain(..).try_for_each(|part| self.file.append(&part))?;
        if !self.buffer.is_empty() {
            self.file.append(&self.buffer)?;
            self.written = self.len();
            self.buffer.clear();
            self.buffer.shrink_to(KEPT_CAPACITY);
        }
        Ok(())
    }

    /// Syncs what has been written.
    #[track_caller]
    pub fn sync(&mut self) -> io::Result<()> {
        self.file.sync()
    }
}

/// Reads the frames in a part of a file, and finds its way past damage.
pub struct Reader {
    name: Name,
    file: Box<dyn File>,
    size: u64,
    /// What is left to read.
    part: Range<u64>,
    /// The bytes from `part.start` on that have been read.
    window: Bytes,
    /// How many bytes are read at once, unless a frame is longer.
    read_ahead: usize,
}

impl Reader {
    /// A reader of all the frames after the header.
    pub fn open(disk: &dyn Disk, name: Name) -> io::Result<Self> {
        let file = disk.open(&name.to_string())?;
        let size = file.size()?;
        Ok(Self { name, file, size, part: START..size, window: Bytes::new(), read_ahead: 64 << 10 })
    }

    /// For a caller that may stop long before the end of the part.
    pub fn read_ahead_at_most(&mut self, bytes: u64) {
        self.read_ahead = bytes.clamp(128, self.read_ahead as u64) as usize;
    }

    /// The file's length.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Goes on with another part of the file.
    pub fn select(&mut self, part: Range<u64>) {
        (self.part, self.window) = (part, Bytes::new());
    }

    /// The version and the header, each unless it is damaged.
    pub fn header(mut self) -> io::Result<(Option<u32>, Option<Header>)> {
        self.select(0..START);
        let Some(found) = self.peek(PREAMBLE_LEN)? else { return Ok((None, None)) };
        let version = (&found[MAGIC.len()..]).get_u32_le();
        let version = (found == preamble(version)).then_some(version);
        self.skip(PREAMBLE_LEN);
        let fields = self.frame()?.and_then(|mut body| take_words(&mut body));
        let header = |[time, wall, mark]: [u64; 3]| Header { stamp: Timestamp { time, wall }, mark };
        Ok((version, fields.map(header)))
    }

    /// The next `len` bytes, if there are so many.
    fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        let left = self.part.end.min(self.size).saturating_sub(self.part.start);
        if self.window.len() < len && len as u64 <= left {
            // Reading the next frame's prefix too saves a system call.
            let wanted = len.saturating_add(PREFIX_LEN).max(self.read_ahead);
            let mut bytes = vec![0; left.min(wanted as u64) as usize];
            let (known, new) = bytes.split_at_mut(self.window.len());
            known.copy_from_slice(&self.window);
            let read = self.file.read_at(self.part.start + known.len() as u64, new);
            read.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", self.name)))?;
            self.window = bytes.into();
        }
        Ok(self.window.get(..len))
    }

    fn skip(&mut self, len: usize) -> Bytes {
        self.part.start += len as u64;
        self.window.split_to(len)
    }

    /// The length of the frame that begins here, with its check and checksum, if one does.
    fn prefix(&mut self) -> io::Result<Option<(usize, u32, u32)>> {
        let Some(mut prefix) = self.peek(PREFIX_LEN)? else { return Ok(None) };
        let (len, found, sum) = (prefix.get_u32_le(), prefix.get_u32_le(), prefix.get_u32_le());
        let fits = len > 0 && u64::from(len) + PREFIX_LEN as u64 <= self.size - self.part.start;
        let is_good = fits && found == check(self.name, self.part.start, len);
        Ok(is_good.then_some((PREFIX_LEN.saturating_add(len as usize), found, sum)))
    }

    /// Takes the frame that begins here, if it is good.
    fn frame(&mut self) -> io::Result<Option<Bytes>> {
        let Some((len, check, sum)) = self.prefix()? else { return Ok(None) };
        let is_good = self.peek(len)?.is_some_and(|frame| checksum(check, &frame[PREFIX_LEN..]) == sum);
        Ok(is_good.then(|| self.skip(len).split_off(PREFIX_LEN)))
    }

    /// The offsets and the body of the next frame. A gap, whose bytes are damaged or missing, has no body.
    pub fn next(&mut self) -> io::Result<Option<(Range<u64>, Option<Bytes>)>> {
        let start = self.part.start;
        if self.part.is_empty() {
            return Ok(None);
        }
        if let Some(body) = self.frame()? {
            return Ok(Some((start..self.part.start, Some(body))));
        }
        let mut bad_len = self.prefix()?.map_or(1, |(len, ..)| len);
        while self.peek(bad_len)?.is_some() {
            self.skip(bad_len);
            if self.prefix()?.is_some() {
                return Ok(Some((start..self.part.start, None)));
            }
            bad_len = 1;
        }
        self.select(self.part.end..self.part.end);
        Ok(Some((start..self.part.start, None)))
    }
}
