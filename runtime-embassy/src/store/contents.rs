//! A log with its index, from which the store's live contents are read.

use alloc::vec::Vec;
use core::ops::Range;

use embedded_storage_async::nor_flash::NorFlash;
use hikyaku_core::Instant;
use hikyaku_core::store::{Change, Item, Load, Loaded};

use super::WriteError;
use super::index::{Index, Window, placed};
use super::log::{Cursor, Log};
use super::sectors::{Half, Sectors};

pub(super) struct Contents {
    pub log: Log,
    pub index: Index,
    /// Whether the log has a batch. Until then it is only a copy, and the next start would use the other half.
    pub is_committed: bool,
    /// The time of the last record.
    pub time: Instant,
}

/// One pass through the log.
#[derive(Default)]
pub(super) struct Pass {
    cursor: Cursor,
    /// If set, the pass is only about these positions of this queue.
    only: Option<(u64, Range<u64>)>,
    /// How many records it has found sound.
    pub records: u32,
}

impl Contents {
    pub fn empty(half: Half, seed: u64, time: Instant) -> Self {
        Self { log: Log::empty(half), index: Index::new(seed), is_committed: false, time }
    }

    /// Reads a half that has this many sectors in use.
    pub async fn read<F: NorFlash>(sectors: &mut Sectors<F>, half: Half, used: u32, seed: u64) -> Self {
        let mut contents =
            Self { log: Log::unread(sectors, half), ..Self::empty(half, seed, Instant::default()) };
        let (mut cursor, mut last) = (Cursor::default(), Cursor::default());
        while let Some(record) = contents.log.next(sectors, &mut cursor).await {
            contents.apply(record.at, record.is_batch, record.time, &record.changes);
            last = cursor;
        }
        contents.log.end_after::<F>(last, used);
        contents
    }

    fn apply(&mut self, at: Cursor, is_batch: bool, time: Instant, changes: &[u8]) {
        self.index.apply(at, changes);
        self.is_committed |= is_batch;
        self.time = time;
    }

    pub async fn append<F: NorFlash>(
        &mut self,
        sectors: &mut Sectors<F>,
        is_batch: bool,
        time: Instant,
        changes: &[u8],
    ) -> Result<(), WriteError> {
        let at = self.log.append(sectors, is_batch, time, changes).await?;
        self.apply(at, is_batch, time, changes);
        Ok(())
    }

    /// Visits the live puts and pushes of a pass's next record. Returns where that is, or `None` at the log's end.
    pub async fn visit_next<F: NorFlash>(
        &mut self,
        sectors: &mut Sectors<F>,
        pass: &mut Pass,
        visit: &mut dyn FnMut(Change<'_>),
    ) -> Option<Cursor> {
        let record = self.log.next(sectors, &mut pass.cursor).await?;
        pass.records += 1;
        for (change, place) in placed(record.at, &record.changes) {
            let is_live = match change {
                Change::Put { key, .. } => pass.only.is_none() && self.index.is_current(key, place),
                Change::Push { queue: id, position, .. }
                    if pass.only.as_ref().is_none_or(|only| only.0 == id && only.1.contains(&position))
                        && let Some(queue) = self.index.queue(id) =>
                {
                    if queue.is_live(position, place).is_none() {
                        queue.checked = Some(search(self.log, sectors, record.at, id, position).await);
                    }
                    queue.is_live(position, place) == Some(true)
                }
                _ => false,
            };
            if is_live {
                visit(change);
            }
        }
        Some(record.at)
    }

    pub async fn load<F: NorFlash>(&mut self, sectors: &mut Sectors<F>, load: &Load) -> Loaded {
        let mut loaded = Loaded { ticket: load.ticket, items: Vec::new(), next: load.positions.end };
        let Some(queue) = self.index.queue(load.queue) else { return loaded };
        // The positions that are still to be looked for.
        let mut wanted = load.positions.start..load.positions.end.min(queue.end);
        let only = Some((load.queue, wanted.clone()));
        let (mut pass, mut bytes) = (Pass { cursor: queue.seek(wanted.start), only, records: 0 }, 0);
        while !wanted.is_empty() {
            let mut first_taken = None;
            let visit = &mut |change: Change<'_>| {
                if let Change::Push { position, label, message, .. } = change
                    && wanted.contains(&position)
                {
                    bytes += message.len();
                    if bytes > load.max_bytes && !loaded.items.is_empty() {
                        (loaded.next, wanted.end) = (position, position);
                    } else {
                        loaded.items.push(Item { position, label, message: message.into() });
                        (first_taken, wanted.start) = (first_taken.or(Some(position)), position + 1);
                    }
                }
            };
            let Some(at) = self.visit_next(sectors, &mut pass, visit).await else { break };
            if let Some((queue, position)) = self.index.queue(load.queue).zip(first_taken) {
                queue.bookmark = (position, at);
            }
        }
        loaded
    }
}

/// Finds out which positions of a queue are settled, from one that was pushed in the record at `cursor`.
async fn search<F: NorFlash>(
    log: Log,
    sectors: &mut Sectors<F>,
    mut cursor: Cursor,
    queue: u64,
    position: u64,
) -> Window {
    let mut window = Window::at(position);
    while let Some(record) = log.next(sectors, &mut cursor).await {
        placed(record.at, &record.changes).for_each(|(change, _)| window.apply(queue, &change));
    }
    window
}
