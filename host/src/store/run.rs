//! Runs: the neighbouring messages of one queue, side by side in a spill file.

use std::io;
use std::ops::Range;

use bytes::{Buf, Bytes};
use hikyaku_core::store::{Change, ChangeWriter, changes};

use super::files::Files;
use super::frame::{Piece, Writer, take_words, words};
use super::name::{Kind, Name};

/// A queue's item in memory.
#[derive(Clone, Debug)]
pub struct Slot {
    pub position: u64,
    pub label: u32,
    /// How many checkpoints had begun when it was pushed.
    pub epoch: u32,
    pub message: Bytes,
}

impl Slot {
    /// About how many bytes it takes in a run.
    pub fn weight(&self) -> u64 {
        8 + self.message.len() as u64
    }
}

/// Names a run by its queue and the first position that it was written with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunKey {
    pub queue: u64,
    pub start: u64,
}

impl RunKey {
    /// Big-endian, so that the bytes sort as the keys do.
    pub fn encode(self) -> Vec<u8> {
        [self.queue.to_be_bytes(), self.start.to_be_bytes()].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { queue: bytes.try_get_u64().ok()?, start: bytes.try_get_u64().ok()? })
    }
}

/// Where a run is, and which of its items are unsettled.
#[derive(Clone, Debug)]
pub struct Run {
    pub file: Name,
    pub offset: u64,
    len: u32,
    /// How many items it was written with.
    count: u32,
    /// The sum of their messages' lengths.
    bytes: u32,
    /// In order, apart, and not empty.
    unsettled: Vec<Range<u64>>,
}

impl Run {
    /// Adds a run of these items to a spill file. There must be some.
    pub fn write(writer: &mut Writer, queue: u64, slots: &[Slot]) -> (RunKey, Self) {
        /// Damage loses a whole frame, and each frame costs 12 bytes.
        const FRAME_BYTES: usize = 4096;
        let (offset, mut frame) = (writer.len(), ChangeWriter::default());
        for Slot { position, label, message, .. } in slots {
            if frame.len() >= FRAME_BYTES {
                writer.frame([], &frame.finish());
            }
            frame.write(Change::Push { queue, position: *position, label: *label, message });
        }
        writer.frame([], &frame.finish());
        let stretches = slots.chunk_by(|one, next| one.position + 1 == next.position);
        let run = Self {
            file: writer.name,
            offset,
            len: (writer.len() - offset) as u32,
            count: slots.len() as u32,
            bytes: slots.iter().map(|slot| slot.message.len() as u32).sum(),
            unsettled: stretches.map(|all| all[0].position..all[0].position + all.len() as u64).collect(),
        };
        (RunKey { queue, start: slots[0].position }, run)
    }

    /// A run of all the items in the frame that has this place in a spill file.
    pub fn of_frame(file: Name, place: Range<u64>, body: &[u8]) -> Option<(RunKey, Self)> {
        let len = u32::try_from(place.end - place.start).ok()?;
        let mut run = Self { file, offset: place.start, len, count: 0, bytes: 0, unsettled: Vec::new() };
        let mut key = None;
        for change in changes(body).flatten() {
            if let Change::Push { queue, position, message, .. } = change
                && key.get_or_insert(RunKey { queue, start: position }).queue == queue
                && position >= run.span().end
            {
                run.append(position..position.checked_add(1)?);
                run.count += 1;
                run.bytes += message.len() as u32;
            }
        }
        Some((key?, run))
    }

    /// Takes in a run of the same queue and file, if that follows it directly in both and they fit.
    /// Across a gap in the positions there may be a run in another file.
    pub fn join(&mut self, next: &Self, max_bytes: u64) -> bool {
        let follows = self.end() == next.offset && self.span().end == next.span().start;
        let joins = follows && next.end() - self.offset <= max_bytes;
        if joins {
            next.unsettled.iter().for_each(|positions| self.append(positions.clone()));
            self.len += next.len;
            self.count += next.count;
            self.bytes += next.bytes;
        }
        joins
    }

    fn append(&mut self, positions: Range<u64>) {
        match self.unsettled.last_mut() {
            Some(last) if last.end == positions.start => last.end = positions.end,
            _ => self.unsettled.push(positions),
        }
    }

    /// Reads the unsettled items, in order, but for any that damage has taken.
    pub fn read(&self, files: &mut Files, queue: u64) -> io::Result<Vec<Slot>> {
        let mut slots = Vec::<Slot>::new();
        let mut reader = match files.read(self.file) {
            Err(error) if files.has_gone(self.file, &error) => return Ok(slots),
            reader => reader?,
        };
        reader.select(self.offset..self.end());
        while let Some(piece) = reader.next()? {
            let Piece::Frame(body) = piece else { continue };
            for change in changes(&body).flatten() {
                if let Change::Push { queue: owner, position, label, message } = change
                    && owner == queue
                    && self.holds(position)
                    && slots.last().is_none_or(|last| last.position < position)
                {
                    slots.push(Slot { position, label, epoch: 0, message: body.slice_ref(message) });
                }
            }
        }
        if reader.met_bad_sectors {
            // If the whole device is away, nothing is lost yet.
            files.disk.sync()?;
        }
        Ok(slots)
    }

    /// The offset just after it.
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }

    fn holds(&self, position: u64) -> bool {
        let index = self.unsettled.partition_point(|range| range.end <= position);
        self.unsettled.get(index).is_some_and(|range| range.start <= position)
    }

    /// Whether it has an unsettled item at any of these positions.
    pub fn overlaps(&self, positions: &Range<u64>) -> bool {
        !self.touched(positions).is_empty()
    }

    fn touched(&self, positions: &Range<u64>) -> Range<usize> {
        let first = self.unsettled.partition_point(|range| range.end <= positions.start);
        first..self.unsettled.partition_point(|range| range.start < positions.end)
    }

    /// Settles some items. It must [overlap](Self::overlaps) them.
    pub fn settle(&mut self, positions: &Range<u64>) {
        let touched = self.touched(positions);
        let before = self.unsettled[touched.start].start..positions.start;
        let after = positions.end..self.unsettled[touched.end - 1].end;
        self.unsettled.splice(touched, [before, after].into_iter().filter(|range| !range.is_empty()));
    }

    /// This run with only those items unsettled that are so in the other too, if there are any.
    pub fn shared_with(&self, other: &Self) -> Option<Self> {
        let shared = self.unsettled.iter().flat_map(|own| {
            let others = other.unsettled[other.touched(own)].iter();
            others.map(|other| own.start.max(other.start)..own.end.min(other.end))
        });
        Some(Self { unsettled: shared.collect(), ..*self }).filter(|run| !run.unsettled.is_empty())
    }

    /// From its first unsettled item to just after its last.
    pub fn span(&self) -> Range<u64> {
        let ends = self.unsettled.first().zip(self.unsettled.last());
        ends.map_or(0..0, |(first, last)| first.start..last.end)
    }

    /// How many items are unsettled.
    pub fn unsettled(&self) -> u64 {
        self.unsettled.iter().map(|range| range.end - range.start).sum()
    }

    /// The sum of the unsettled messages' lengths, if that can be told without reading them.
    pub fn message_bytes(&self) -> Option<u64> {
        (self.unsettled() == u64::from(self.count)).then_some(self.bytes.into())
    }

    /// The unsettled items' share of its bytes, which is 0 only if there are none.
    pub fn weight(&self) -> u64 {
        (u64::from(self.len) * self.unsettled()).div_ceil(self.count.into())
    }

    pub fn encode(&self) -> Vec<u8> {
        let sizes = [self.file.salt, self.len, self.count, self.bytes].map(u64::from);
        let ranges = self.unsettled.iter().flat_map(|range| [range.start, range.end]);
        words([self.file.number, self.offset].into_iter().chain(sizes).chain(ranges)).collect()
    }

    pub fn decode(key: &[u8], mut value: &[u8]) -> Option<(RunKey, Self)> {
        let key = RunKey::decode(key)?;
        let [number, offset] = take_words(&mut value)?;
        let [salt, len, count, bytes] = take_words(&mut value)?.map(|word| word as u32);
        let ranges = std::iter::from_fn(|| take_words(&mut value).map(|[start, end]| start..end));
        let file = Name::new(Kind::Spill, number, salt);
        let run = Self { file, offset, len, count, bytes, unsettled: ranges.collect() };
        let is_sound = number.max(offset) < Name::MAX_NUMBER
            && run.unsettled.iter().flat_map(|range| [range.start, range.end]).is_sorted_by(|a, b| a < b)
            && key.start <= run.span().start
            && (1..=u64::from(count.min(len))).contains(&run.unsettled());
        is_sound.then_some((key, run))
    }
}
