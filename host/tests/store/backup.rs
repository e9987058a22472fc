//! Backups, of a store that goes on working and of one that is closed.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use hikyaku_core::store::{Change, ChangeWriter, MemoryStore, Record};
use hikyaku_host::store::{Backup, Command, Error, Folder, Snapshot, Store};
use tempfile::TempDir;

use crate::format::copy;
use crate::rig::{Lines, Rig, TINY, Workload, batch, contents, push, seeds};

fn open(folder: &Path) -> (Store, Lines) {
    let lines = Lines::default();
    (Store::open(Folder::lock(folder).unwrap(), TINY, lines.log()).unwrap(), lines)
}

fn back_up(snapshot: Snapshot, to: &Path) -> Result<(), Error> {
    let (manifest, mut backup) = (snapshot.manifest()?, Backup::begin(to)?);
    snapshot.read(|name, piece| backup.write(name, piece))?;
    backup.finish(manifest)
}

fn restore(snapshot: Snapshot) -> MemoryStore {
    let to = TempDir::new().unwrap();
    back_up(snapshot, to.path()).unwrap();
    let (mut store, lines) = open(to.path());
    assert_eq!(lines.all(), [""; 0]);
    contents(&mut store).unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_snapshot_holds_its_moment_however_the_store_goes_on() {
    for seed in seeds() {
        let (folder, Workload { batches, models }) = (TempDir::new().unwrap(), Workload::new(seed, 120));
        let (mut store, mut snapshots) = (open(folder.path()).0, Vec::new());
        for (number, changes) in (1..).zip(batches) {
            store.apply(batch(number, changes), SystemTime::UNIX_EPOCH);
            if number % 2 == 0 {
                store.sync().unwrap();
            }
            // So few steps that the snapshots fall into every stage of compaction.
            (0..number % 7).for_each(|_| _ = store.step());
            if number % 3 == 0 {
                snapshots.push((number, Snapshot::of_open(&mut store, folder.path().into())));
            }
        }
        // The files that were kept for the snapshots do no harm after a crash.
        let crashed = TempDir::new().unwrap();
        for name in names(folder.path()) {
            fs::copy(folder.path().join(&name), crashed.path().join(&name)).unwrap();
        }
        assert!(contents(&mut open(crashed.path()).0).unwrap() == models[120]);

        for (number, snapshot) in snapshots {
            assert!(restore(snapshot) == models[number as usize], "seed {seed}, batch {number}");
        }
        let journals = || names(folder.path()).iter().filter(|name| name.ends_with(".journal")).count();
        assert!(journals() > 5);
        while store.step() {}
        assert_eq!(journals(), 1);
    }
}

#[test]
fn a_full_disk_gets_back_the_room_that_a_stuck_backup_holds() {
    let mut rig = Rig::new(64_000);
    (0..1_000).for_each(|position| rig.commit([push(1, position, &[position as u8; 700])]));
    let _stuck = Snapshot::of_open(&mut rig.store, "unread".into());
    let files = rig.sizes(".spill").len();
    rig.commit([Change::Clear { queue: 1 }]);
    rig.store.health();
    rig.compact();
    assert!(files > 1 && rig.sizes(".spill").len() == files);

    rig.disk.set_capacity(rig.disk.usage().held + 50_000);
    assert!(rig.store.health().writable);
    rig.compact();
    assert_eq!(rig.sizes(".spill"), [0; 0]);
}

#[test]
fn a_copy_lacks_only_the_identity_and_the_incoming_qos_2_identifiers() {
    let (folder, mut changes) = (copy(), ChangeWriter::default());
    let (mut store, _) = open(folder.path());
    let mut expected = contents(&mut store).unwrap();
    Record::Identity(7).put(&mut changes);
    store.apply(batch(1, changes.finish()), SystemTime::now());
    store.close().unwrap();

    let mut deletion = ChangeWriter::default();
    Record::Received { session: 1, packet_id: 9 }.delete(&mut deletion);
    let before = expected.clone();
    expected.apply(&deletion.finish()).unwrap();
    assert!(expected != before && restore(Snapshot::of_closed(folder.path()).unwrap()) == expected);
}

#[test]
fn a_closed_store_is_kept_closed_while_it_is_read() {
    let folder = copy();
    let broker = Folder::lock(folder.path()).unwrap();
    assert!(matches!(Snapshot::of_closed(folder.path()), Err(Error::Locked(_))));
    drop(broker);
    let _snapshot = Snapshot::of_closed(folder.path()).unwrap();
    assert!(matches!(Folder::lock(folder.path()), Err(Error::Locked(_))));
}

#[test]
fn a_folder_that_holds_anything_is_refused_and_left_alone() {
    let (store, other) = (copy(), TempDir::new().unwrap());
    fs::write(other.path().join("notes"), "mine").unwrap();
    for (folder, expected) in [(&store, "already holds a store"), (&other, "is not empty")] {
        let before = names(folder.path());
        let error = Backup::begin(folder.path()).err().unwrap().to_string();
        assert!(error.contains(expected) && names(folder.path()) == before, "{error}");
    }
}

#[test]
fn an_unfinished_backup_is_no_store() {
    let (from, to) = (copy(), TempDir::new().unwrap());
    let mut backup = Backup::begin(to.path()).unwrap();
    Snapshot::of_closed(from.path()).unwrap().read(|name, piece| backup.write(name, piece)).unwrap();
    assert!(backup.write("../00000001-00000000.spill", b"").is_err());
    assert!(matches!(
        Command::Inspect { json: false }.run(to.path(), &mut Vec::new()),
        Err(Error::IncompleteBackup(_))
    ));
    assert!(matches!(Snapshot::of_closed(to.path()), Err(Error::IncompleteBackup(_))));
    assert!(Backup::begin(to.path()).err().unwrap().to_string().contains("unfinished backup"));
    drop(backup);
    assert_eq!(names(to.path()), [""; 0]);
}

#[test]
fn damage_is_copied_and_reported() {
    let (from, to) = (copy(), TempDir::new().unwrap());
    let spill = from.path().join(names(from.path()).into_iter().find(|it| it.ends_with(".spill")).unwrap());
    let mut bytes = fs::read(&spill).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(spill, bytes).unwrap();
    let error = back_up(Snapshot::of_closed(from.path()).unwrap(), to.path()).unwrap_err().to_string();
    assert!(error.starts_with("done, but") && error.ends_with("20 messages of queue 3 are lost."), "{error}");
    let mut exported = Vec::new();
    Command::Export { queue: "up".into() }.run(to.path(), &mut exported).unwrap();
    assert_eq!(str::from_utf8(&exported).unwrap().lines().count(), 21);
}
