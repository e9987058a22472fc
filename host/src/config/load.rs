//! From settings to what the core runs on.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use hikyaku_core::acl::Acl;
use hikyaku_core::config::{self as rules, Config, Secret};
use hikyaku_core::log::Level;

use super::password::{PasswordFile, Passwords};
use super::{Error, Note, Place, Protocol, Settings, text};
use crate::describe_error;

/// Settings with their password and ACL files read.
#[derive(Clone, Debug)]
pub struct Loaded {
    /// The core's configuration.
    pub config: Config,
    /// The password files, to check the logins that the core asks about.
    pub passwords: Passwords,
    /// Warnings about those files, to log.
    pub notes: Vec<Note>,
}

impl Settings {
    /// Reads the password and ACL files, each once however many listeners name it.
    pub fn load(&self) -> Result<Loaded, Error> {
        let mut config = Config { listeners: Vec::new(), acls: Vec::new(), ..self.broker.clone() };
        let (mut passwords, mut notes) = (Passwords::default(), Vec::new());
        let (mut acls, mut password_files) = (HashMap::new(), HashMap::new());

        // Bridges log in through the core's first listener, which must not be the status page.
        let mut listeners: Vec<_> = self.listeners_by_id().collect();
        listeners.sort_by_key(|(_, listener)| listener.protocol == Protocol::HttpApi);
        for (id, listener) in listeners {
            if let Some(path) = &listener.password_file {
                if !password_files.contains_key(path) {
                    password_files.insert(path, Arc::new(PasswordFile::parse(path, &read(path)?)?));
                    notes.extend(warn_if_exposed(path, 0o006));
                }
                passwords.insert(id, Arc::clone(&password_files[path]));
            }
            if let Some(path) = listener.acl_file.as_ref().filter(|path| !acls.contains_key(path)) {
                acls.insert(path, config.acls.len());
                config.acls.push(read_acl(path)?);
                notes.extend(warn_if_exposed(path, 0o002));
            }
            config.listeners.push(rules::Listener {
                id,
                checks_passwords: listener.password_file.is_some(),
                acl: listener.acl_file.as_ref().map(|path| acls[path]),
                ..listener.rules.clone()
            });
        }

        // A token may not have been fetched yet, so a bad file does not stop the start.
        for path in self.bridges.iter().filter_map(|bridge| bridge.password_file.as_deref()) {
            let warning = |text| Note { level: Level::Warning, place: None, text };
            notes.extend(
                read_password("remote_password_file", path)
                    .err()
                    .map(warning)
                    .or_else(|| warn_if_exposed(path, 0o006)),
            );
        }

        notes.extend(self.persistence.password_file.as_ref().and_then(|path| warn_if_exposed(path, 0o006)));

        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let bridges = self.bridges.iter().map(|bridge| rules::Bridge {
            transport_digest: hasher.hash_one((
                &bridge.socket,
                &bridge.tls,
                &bridge.websockets,
                &bridge.proxy,
                &bridge.password_file,
            )),
            ..bridge.rules.clone()
        });
        config.bridges = bridges.collect();
        Ok(Loaded { config, passwords, notes })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    text::read(path).map_err(|error| Error::AccessFileUnreadable(path.into(), error))
}

pub(crate) fn read_acl(path: &Path) -> Result<Acl, Error> {
    Acl::parse(&text::clean(path, &read(path)?)?)
        .map_err(|error| Place::new(path, error.line).error(error.cause))
}

/// The one line of the file that an option names, without a byte-order mark or outer blanks.
pub(crate) fn read_password(option: &str, path: &Path) -> Result<Secret, String> {
    let error = |cause: &str| format!("{option} {}: {cause}", path.display());
    let bytes = text::read(path).map_err(|cause| error(&describe_error(&cause)))?;
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    match text::trim(text.ok_or_else(|| error("it is not UTF-8; save the file as UTF-8"))?) {
        "" => Err(error("it is empty")),
        line if line.contains(['\r', '\n']) => Err(error("it has more than one line")),
        line if line.len() > u16::MAX.into() => Err(error("a password is at most 65535 bytes")),
        line => Ok(Secret::new(line)),
    }
}

/// A warning if the file's mode has any of these bits for other users.
fn warn_if_exposed(path: &Path, bits: u32) -> Option<Note> {
    let mode = path.metadata().ok()?.permissions().mode();
    let text = format!("{} is open to every user of this machine; run `chmod o=` on it", path.display());
    (mode & bits != 0).then_some(Note { level: Level::Warning, place: None, text })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn password(bytes: &[u8]) -> Result<Secret, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_password("option", file.path()).map_err(|error| error.split_once(": ").unwrap().1.into())
    }

    #[test]
    fn a_remote_password_is_the_same_however_its_file_was_saved() {
        for text in ["#sé same", "#sé same\n", "#sé same\r\n", "\u{FEFF}#sé same\r\n\r\n", "\n #sé same \r"]
        {
            assert_eq!(password(text.as_bytes()), Ok(Secret::new("#sé same")), "{text:?}");
        }
    }

    #[test]
    fn a_file_that_holds_no_one_password_is_refused() {
        for (bytes, cause) in [
            (&b"\r\n"[..], "it is empty"),
            (b"a\nb", "it has more than one line"),
            (b"a\0b\0", "it is not UTF-8; save the file as UTF-8"),
            (b"s\xe9same", "it is not UTF-8; save the file as UTF-8"),
            (&[b'a'; 65_536], "a password is at most 65535 bytes"),
        ] {
            assert_eq!(password(bytes), Err(cause.into()));
        }
    }
}
