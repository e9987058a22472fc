//! The tables, and the settings of the server that they depend on.

use super::connection::Connection;
use super::error::Result;
use super::{Error, Settings};

pub const VERSION: i32 = 1;

/// The advisory lock under which the tables are made: `hikyaku` in ASCII.
const LOCK: i64 = 0x0068_696B_7961_6B75;

/// Whether the tables are there. Those of a later version are an error.
pub fn exists(connection: &Connection) -> Result<bool> {
    // Unlike `to_regclass`, this sees a table that was made while this transaction waited for the lock.
    const FIND: &str = "SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = 'hikyaku_schema' AND nspname = ANY (current_schemas(false))";
    if connection.query(FIND, &[])?.is_empty() {
        return Ok(false);
    }
    match connection.one("SELECT max(version) FROM hikyaku_schema", &[])?.try_get(0)? {
        ..=VERSION => Ok(true),
        newer => Err(Error::Newer(newer)),
    }
}

/// Makes the tables and the store's rows, unless they are there.
pub fn prepare(connection: &Connection, settings: &Settings) -> Result<()> {
    if !exists(connection)? {
        connection.run(&format!("BEGIN; SELECT pg_advisory_xact_lock({LOCK})"))?;
        if !exists(connection)? {
            connection.run(include_str!("schema.sql"))?;
        }
        connection.run("COMMIT")?;
    }
    // `ON CONFLICT` alone would use up an id each time, and wait for a hub that has the row locked.
    const ADD_STORE: &str = "INSERT INTO hikyaku_stores (name) SELECT $1
        WHERE NOT EXISTS (SELECT FROM hikyaku_stores WHERE name = $1) ON CONFLICT DO NOTHING";
    const ADD_LEASE: &str = "INSERT INTO hikyaku_leases (name) SELECT $1
        WHERE NOT EXISTS (SELECT FROM hikyaku_leases WHERE name = $1) ON CONFLICT DO NOTHING";
    connection.pipeline(&[(ADD_STORE, &[&settings.name]), (ADD_LEASE, &[&settings.name])])
}

/// What is wrong with the server's settings, for the log.
pub fn warnings(connection: &Connection, settings: &Settings) -> Result<Vec<&'static str>> {
    const READ: &str = "SELECT current_setting('fsync') = 'off', current_setting('full_page_writes') = 'off',
        (current_setting('synchronous_standby_names') = '' OR current_setting('synchronous_commit') = 'local')
            AND ($1 OR EXISTS (SELECT FROM pg_stat_replication)),
        current_setting('autovacuum') = 'off'";
    const WARNINGS: [&str; 4] = [
        "fsync is off in the database, so a power cut there can lose acknowledged messages",
        "full_page_writes is off in the database, so on most file systems a power cut there can damage the store",
        "the database does not wait for a replica, so promoting one can lose acknowledged messages. Set \
         synchronous_standby_names, and synchronous_commit to on",
        "autovacuum is off in the database, so the tables grow until you vacuum them",
    ];
    let row = connection.one(READ, &[&(settings.url.hosts.len() > 1)])?;
    Ok(WARNINGS
        .into_iter()
        .enumerate()
        .filter_map(|(column, text)| row.get::<_, bool>(column).then_some(text))
        .collect())
}
