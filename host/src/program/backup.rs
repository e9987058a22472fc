//! Writing a backup for `hikyaku store backup`, wherever its bytes come from.

use std::io::Write;
use std::path::Path;

use super::progress::Progress;
use crate::status::format::bytes;
use crate::store::{Backup, Error, Manifest, Snapshot};

/// Backs up a store that no broker is using.
pub(super) fn of_closed(store: &Path, to: &Path, out: &mut impl Write) -> Result<(), Error> {
    let (snapshot, mut copying) = (Snapshot::of_closed(store)?, Copying::begin(to)?);
    copying.expect(snapshot.manifest()?);
    snapshot.read(|name, piece| copying.write(name, piece))?;
    copying.finish(out)
}

/// A backup that shows its progress.
pub(super) struct Copying<'a> {
    to: &'a Path,
    backup: Backup,
    manifest: Manifest,
    copied: u64,
    progress: Progress,
}

impl<'a> Copying<'a> {
    pub fn begin(to: &'a Path) -> Result<Self, Error> {
        Ok(Self {
            to,
            backup: Backup::begin(to)?,
            manifest: Manifest::default(),
            copied: 0,
            progress: Progress::new(),
        })
    }

    /// This comes before the first piece.
    pub fn expect(&mut self, manifest: Manifest) {
        self.manifest = manifest;
    }

    pub fn write(&mut self, name: &str, piece: &[u8]) -> Result<(), Error> {
        self.copied += piece.len() as u64;
        self.progress.show(format_args!("Copied {} of {}.", bytes(self.copied), bytes(self.manifest.bytes)));
        self.backup.write(name, piece)
    }

    pub fn finish(mut self, out: &mut impl Write) -> Result<(), Error> {
        self.progress.show_stage("Checking the copy.");
        self.backup.finish(self.manifest)?;
        Ok(writeln!(out, "Backed up {} to {}.", bytes(self.copied), self.to.display())?)
    }
}
