//! Random batches, which the tests of every kind of store share.

use hikyaku_core::store::{Change, ChangeWriter, MemoryStore};

/// Batches of every kind of change, with the model before the first and after each.
pub struct Workload {
    pub batches: Vec<Vec<u8>>,
    pub models: Vec<MemoryStore>,
}

impl Workload {
    pub const QUEUES: u64 = 5;

    pub fn new(seed: u64, len: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut batches, mut models) = (Vec::new(), vec![MemoryStore::default()]);
        let mut unsettled = [const { 0..0 }; Self::QUEUES as usize];
        for number in 1..=len {
            let mut batch = ChangeWriter::default();
            // No two models are alike, so a store's contents tell how many batches it has.
            batch.write(Change::Put { key: b"batch", value: &number.to_le_bytes() });
            for _ in 0..random.u8(..12) {
                let bytes = vec![random.u8(..); random.usize(..70)];
                let (key, queue) = ([random.u8(..20)], random.u64(..Self::QUEUES));
                let span = &mut unsettled[queue as usize];
                batch.write(match random.u8(..40) {
                    0..5 => Change::Put { key: &key, value: &bytes },
                    5..7 => Change::Delete { key: &key },
                    7 => {
                        *span = 0..0;
                        Change::Clear { queue }
                    }
                    // The first queue is never drained, so it pins a little of many files.
                    8..16 if queue > 0 => {
                        let start = std::mem::replace(&mut span.start, span.end);
                        span.start = random.u64(start..=span.end);
                        Change::Settle { queue, positions: start..span.start }
                    }
                    8..18 => {
                        let start = random.u64(span.start..=span.end);
                        Change::Settle { queue, positions: start..start + random.u64(..3) }
                    }
                    kind => {
                        span.end += if kind == 18 { 3 } else { 1 };
                        let message = if kind < 24 { &b"the same as before"[..] } else { &bytes };
                        let label = if kind % 4 == 0 { random.u32(..) } else { queue as u32 };
                        Change::Push { queue, position: span.end - 1, label, message }
                    }
                });
            }
            // Messages for several queues: one that is shared by itself, or short ones that are only together.
            let (count, lengths) = if number % 2 == 0 { (1, 40..90) } else { (3, 8..20) };
            let queues = (0..Self::QUEUES).filter(|_| number % 3 == 0 && random.u8(..3) > 0);
            let queues: Vec<_> = queues.collect();
            for index in 0..count {
                let message = vec![number as u8 ^ index; random.usize(lengths.clone())];
                for &queue in &queues {
                    let (span, label) = (&mut unsettled[queue as usize], queue as u32);
                    batch.write(Change::Push { queue, position: span.end, label, message: &message });
                    span.end += 1;
                }
            }
            let (batch, mut model) = (batch.finish(), models[batches.len()].clone());
            model.apply(&batch).unwrap();
            batches.push(batch);
            models.push(model);
        }
        Self { batches, models }
    }
}
