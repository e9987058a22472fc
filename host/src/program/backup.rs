//! `hikyaku store backup`.

use std::io::Write;
use std::path::Path;

use super::progress::Progress;
use crate::status::format::bytes;
use crate::store::{Backup, Error, Manifest, Snapshot};

/// Backs up a store that no broker is using.
pub(super) fn of_closed(store: &Path, to: &Path, out: &mut impl Write) -> Result<(), Error> {
    let snapshot = Snapshot::of_closed(store)?;
    write(to, snapshot.manifest()?, |take| snapshot.read(take), out)
}

/// Makes a backup of the pieces that `read` gives, as [`Snapshot::read`] does.
fn write(
    to: &Path,
    manifest: Manifest,
    read: impl FnOnce(&mut dyn FnMut(&str, &[u8]) -> Result<(), Error>) -> Result<(), Error>,
    out: &mut impl Write,
) -> Result<(), Error> {
    let (mut backup, mut progress, mut copied) = (Backup::begin(to)?, Progress::new(), 0);
    let total = bytes(manifest.bytes);
    read(&mut |name, piece| {
        copied += piece.len() as u64;
        progress.show(format_args!("Copied {} of {total}.", bytes(copied)));
        backup.write(name, piece)
    })?;
    progress.show_stage("Checking the copy.");
    backup.finish(manifest)?;
    Ok(writeln!(out, "Backed up {total} to {}.", to.display())?)
}
