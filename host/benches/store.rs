//! The store's cost for a message, on the disk of the temporary folder: `cargo bench -p hikyaku-host`.

use std::sync::Arc;
use std::time::SystemTime;

use criterion::{Criterion, Throughput};
use hikyaku_core::Instant;
use hikyaku_core::store::{Batch, Change, ChangeWriter};
use hikyaku_host::store::{Folder, Options, Store};

/// Messages behind one sync.
const BATCH: u64 = 2000;

/// Stores batches, each of which settles the one that came `lag` batches before it.
fn measure(criterion: &mut Criterion, name: &str, lag: u64) {
    let folder = tempfile::tempdir().unwrap();
    let log = Arc::new(|_, line: String| eprintln!("{line}"));
    let mut store = Store::open(Folder::lock(folder.path()).unwrap(), Options::new(1), log).unwrap();
    let (mut number, mut message) = (0, [b'x'; 120]);
    let mut store_batch = || {
        let mut writer = ChangeWriter::default();
        for position in number * BATCH..(number + 1) * BATCH {
            message[..8].copy_from_slice(&position.to_le_bytes());
            writer.write(Change::Push { queue: 1, position, label: 1, message: &message });
        }
        if let Some(old) = number.checked_sub(lag) {
            writer.write(Change::Settle { queue: 1, positions: old * BATCH..(old + 1) * BATCH });
        }
        number += 1;
        let batch =
            Batch { number, time: Instant::from_millis(number), awaited: true, changes: writer.finish() };
        store.apply(batch, SystemTime::now());
        assert_eq!(store.sync().unwrap(), number);
        while store.step() {}
    };
    let mut group = criterion.benchmark_group("store");
    group.throughput(Throughput::Elements(BATCH));
    group.bench_function(name, |bencher| bencher.iter(&mut store_batch));
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    measure(&mut criterion, "delivered-at-once", 1);
    measure(&mut criterion, "through-a-backlog", 200);
    criterion.final_summary();
}
