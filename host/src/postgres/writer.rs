//! A store that this process has claimed, and the transaction that every change goes through.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use hikyaku_core::store::{Change, ChangeWriter, Load, Loaded, QueueSummary};

use super::commit::Rows;
use super::connection::{Connection, server_timeouts};
use super::error::Result;
use super::garbage::{self, Deleted};
use super::lease::{Lease, random};
use super::queues::{Garbage, Queues, bigint};
use super::read::{self, StoreRow, Survey};
use super::{Certainty, Error, Settings, schema};
use crate::store::{FORMAT, is_void_after_restore};

/// A commit deletes at least this many settled runs, if there are so many.
const GARBAGE_RUNS: usize = 256;
/// A commit may take as long as the lease, and a second more for each so many bytes, and for each so many rows.
const SLOWEST_BYTES: u64 = 256 << 10;
const SLOWEST_ROWS: u64 = 1_000;

/// Ends the transaction that has the store's row locked, if the caller has the lease. That transaction is a frozen
/// hub's, or the caller's own on a connection that was cut.
const UNLOCK: &str = "SELECT pg_terminate_backend(pid)
    FROM pg_stat_activity, hikyaku_stores JOIN hikyaku_leases USING (name)
    WHERE name = $1 AND holder = $2 AND backend_xid = hikyaku_stores.xmax AND usename = current_user";
/// Notes where and how the store's row is being written, for the next claim to compare.
macro_rules! origin {
    () => {
        "written_by = pg_current_xact_id()::xid, timeline = current_setting('hikyaku.timeline')::integer,
        replicated_at = CASE WHEN current_setting('synchronous_standby_names') <> ''
            AND current_setting('synchronous_commit') <> 'local' THEN clock_timestamp() END"
    };
}
/// The end of the recovery shows a promotion until the next checkpoint does, so they are read in that order.
const NOTE_TIMELINE: &str = "SELECT set_config('hikyaku.timeline',
    greatest((pg_control_recovery()).min_recovery_end_timeline, (pg_control_checkpoint()).timeline_id)::text, false)";
/// A claim marks the store as restored if the database may lack confirmed commits. A row from a dump has been written
/// by another transaction than it says. A promoted replica or a recovered backup has a new timeline, and is trusted
/// only if commits waited for a replica, and this server was already running at the last one that it has.
const CLAIM: &str = concat!(
    "UPDATE hikyaku_stores SET token = $3, claimed_at_commit = last_commit, format = $4,
        is_restored = is_restored OR (written_by <> xmin OR timeline <> current_setting('hikyaku.timeline')::integer
            AND (replicated_at IS NULL OR replicated_at < pg_postmaster_start_time())) IS TRUE, ",
    origin!(),
    " WHERE name = $1 AND format <= $4 AND EXISTS (SELECT FROM hikyaku_leases WHERE name = $1 AND holder = $2)"
);
const LOCK: &str = "SELECT token, last_commit FROM hikyaku_stores WHERE id = $1 FOR UPDATE";
const ADVANCE: &str = concat!(
    "UPDATE hikyaku_stores SET last_commit = $2, last_id = $3, is_incomplete = $4, is_restored = false,
        broker_time = coalesce($5, broker_time),
        wall_time = coalesce((extract(epoch FROM clock_timestamp()) * 1000)::bigint - $6, wall_time), ",
    origin!(),
    " WHERE id = $1"
);

/// The last commit that the database has confirmed to a holder.
#[derive(Clone, Copy)]
pub struct Confirmed {
    token: i64,
    pub commit: i64,
}

impl Confirmed {
    /// How many confirmed commits the store lacks. Any later holder must have claimed it after all of them.
    pub fn lost_in(self, row: &StoreRow) -> i64 {
        (self.commit - if row.token == self.token { row.last_commit } else { row.claimed_at_commit }).max(0)
    }
}

/// A reading of the broker's clock, and when it was taken.
pub type Clock = (hikyaku_core::Instant, Instant);

/// A commit that the database has not confirmed. Every attempt sends the same rows under the same number.
struct Pending {
    rows: Rows,
    clock: Option<Clock>,
    garbage: Vec<Garbage>,
    /// What the last attempt that got as far as `COMMIT` deleted.
    deleted: Deleted,
}

/// What a store held when it was claimed.
pub struct Found {
    pub queues: Vec<QueueSummary>,
    pub shared_bytes: HashMap<u64, u64>,
    /// The time from which the broker's clock goes on.
    pub now: hikyaku_core::Instant,
    /// Whether the database may have gone back in time, so that the claim has deleted the records that this voids.
    pub is_restored: bool,
}

pub struct Writer {
    settings: Settings,
    /// `None` after an error, until a commit has shown that a new connection leads to the same state.
    connection: Option<Connection>,
    store: i32,
    confirmed: Confirmed,
    pending: Option<Pending>,
    /// These two include the pending commit.
    queues: Queues,
    last_id: i64,
    garbage: VecDeque<Garbage>,
    queued_bytes: u64,
    /// Each commit stores this. It is true while a migration is copying into the store.
    pub is_incomplete: bool,
    lease: Lease,
}

impl Writer {
    /// Writes a new token, after which no earlier holder can commit. Then it reads the store, and gives `record` each
    /// key and value, along with what `begin` has made.
    pub fn claim<T>(
        settings: &Settings,
        lease: Lease,
        begin: impl FnOnce(&Found) -> T,
        mut record: impl FnMut(&mut T, &[u8], &[u8]),
    ) -> Result<(Self, Found, T)> {
        let (connection, token) = (connect(settings, &lease)?, random()?);
        connection.query(CLAIM, &[&settings.name, &lease.holder.0, &token, &FORMAT.cast_signed()])?;
        read::begin_snapshot(&connection)?;
        let row = StoreRow::read(&connection, &settings.name)?.filter(|row| row.token == token);
        let row = row.ok_or(Error::Deposed)?;
        let Survey { queues, summaries, shared_bytes, garbage, queued_bytes } =
            Survey::read(&connection, row.id)?;
        let (now, is_restored) = (row.stamp.resume(row.now), row.is_restored);
        let found = Found { queues: summaries, shared_bytes, now, is_restored };
        let (mut result, mut void) = (begin(&found), ChangeWriter::default());
        read::records(&connection, row.id, |key, value| {
            if is_restored && is_void_after_restore(key, value) {
                void.write(Change::Delete { key })
            } else {
                record(&mut result, key, value)
            }
        })?;
        connection.run("COMMIT")?;
        let mut writer = Self {
            settings: settings.clone(),
            connection: Some(connection),
            store: row.id,
            confirmed: Confirmed { token, commit: row.last_commit },
            pending: None,
            queues,
            last_id: row.last_id,
            garbage: garbage.into(),
            queued_bytes,
            is_incomplete: row.is_incomplete,
            lease,
        };
        if is_restored {
            writer.begin([&void.finish()[..]], None);
            writer.commit()?;
        }
        Ok((writer, found, result))
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn certainty(&self) -> &Certainty {
        &self.lease.certainty
    }

    pub fn confirmed(&self) -> Confirmed {
        self.confirmed
    }

    /// The length of the messages in all queues, in which a shared one counts once. It is `None` while settled runs
    /// wait to be deleted, since the broker would take them for messages that it must still make room for.
    pub fn queued_bytes(&self) -> Option<u64> {
        (self.garbage.is_empty() && self.pending.is_none()).then_some(self.queued_bytes)
    }

    /// Whether a commit is needed even if there is no batch.
    pub fn has_work(&self) -> bool {
        self.connection.is_none() || self.queued_bytes().is_none()
    }

    /// Whether the last commit is still to be confirmed. Until then no other can be [begun](Self::begin).
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Makes the next commit of these batches' changes. Without a `clock`, the stored one stays as it is.
    pub fn begin<'a>(&mut self, batches: impl IntoIterator<Item = &'a [u8]>, clock: Option<Clock>) {
        assert!(self.pending.is_none(), "one commit at a time");
        let (rows, garbage) = Rows::new(batches, &mut self.queues, &mut self.last_id);
        let most = GARBAGE_RUNS / 2 + garbage.len();
        self.garbage.extend(garbage);
        let garbage = self.garbage.drain(..most.min(self.garbage.len())).collect();
        self.pending = Some(Pending { rows, clock, garbage, deleted: Deleted::default() });
    }

    /// Tries to make the commit that was begun durable. After an error that may pass, call it again.
    pub fn commit(&mut self) -> Result<()> {
        if self.certainty().is_over() {
            return Err(Error::LeaseLost);
        }
        let connection = self.connection.take().map_or_else(|| connect(&self.settings, &self.lease), Ok)?;
        let pending = self.pending.as_mut().expect("a commit was begun");
        let (rows, number) = (&pending.rows, self.confirmed.commit + 1);
        let most_deleted = (2 * pending.garbage.len() + rows.count()).max(GARBAGE_RUNS);
        let extra =
            (rows.queued_bytes() + rows.record_bytes()) / SLOWEST_BYTES + most_deleted as u64 / SLOWEST_ROWS;
        let timeout = self.settings.lease + Duration::from_secs(extra);
        connection.wait_at_least(timeout);
        connection.run(&format!("BEGIN; {}", server_timeouts("LOCAL", timeout)))?;

        let row = connection.query(LOCK, &[&self.store])?.pop().ok_or(Error::Deposed)?;
        let (token, last_commit): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
        if token != self.confirmed.token || !(number - 1..=number).contains(&last_commit) {
            return Err(Error::Deposed);
        }
        // If the number is there already, an earlier attempt succeeded and only its answer was lost. It may not have
        // reached the replica, so the row is written again all the same: confirming that confirms all before it.
        if last_commit < number {
            rows.write(&connection, self.store)?;
            pending.deleted = garbage::delete(&connection, self.store, &pending.garbage, most_deleted)?;
        }
        let time = pending.clock.map(|(time, _)| bigint(time.as_millis()));
        let age = pending.clock.map(|(_, taken)| taken.elapsed().as_millis() as i64);
        connection
            .query(ADVANCE, &[&self.store, &number, &self.last_id, &self.is_incomplete, &time, &age])?;
        connection.run("COMMIT")?;

        let Pending { rows, garbage, deleted, .. } = self.pending.take().expect("it was there above");
        self.queued_bytes = (self.queued_bytes + rows.queued_bytes()).saturating_sub(deleted.bytes);
        if !deleted.is_all {
            self.garbage.extend(garbage);
        }
        (self.confirmed.commit, self.connection) = (number, Some(connection));
        Ok(())
    }

    /// Answers a load. The last call must have been one that succeeded.
    pub fn load(&mut self, load: &Load) -> Result<Loaded> {
        let connection = self.connection.take().expect("a commit follows every error");
        let loaded = read::load(&connection, self.store, &self.queues, load)?;
        self.connection = Some(connection);
        Ok(loaded)
    }

    /// Checks that the store is as this holder left it, and returns the size of the tables. The last call must have
    /// been one that succeeded.
    pub fn check(&mut self) -> Result<u64> {
        const CHECK: &str =
            "SELECT pg_total_relation_size('hikyaku_records') + pg_total_relation_size('hikyaku_queues')
            + pg_total_relation_size('hikyaku_runs') + pg_total_relation_size('hikyaku_shared')
            FROM hikyaku_stores WHERE id = $1 AND token = $2 AND last_commit = $3";
        let connection = self.connection.take().expect("a commit follows every error");
        let row =
            connection.query(CHECK, &[&self.store, &self.confirmed.token, &self.confirmed.commit])?.pop();
        let bytes: i64 = row.ok_or(Error::Deposed)?.try_get(0)?;
        self.connection = Some(connection);
        Ok(bytes.cast_unsigned())
    }
}

fn connect(settings: &Settings, lease: &Lease) -> Result<Connection> {
    let connection = Connection::open(settings, "store", Some(lease.certainty.clone()))?;
    if !schema::exists(&connection)? {
        return Err(Error::Deposed);
    }
    connection.run(NOTE_TIMELINE)?;
    connection.query(UNLOCK, &[&settings.name, &lease.holder.0])?;
    Ok(connection)
}
