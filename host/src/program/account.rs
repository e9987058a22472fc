//! Giving up root.

use std::ffi::CString;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::Path;
use std::{env, io};

use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid, User};

use super::{Exit, Failure, failed};

/// Without a `user` line, the broker runs as the first of these that exists.
const USUAL_USERS: [&str; 3] = ["mosquitto", "hikyaku", "nobody"];

/// Switches to `user` if the process runs as root. Returns a warning to log if it stays root.
///
/// As in Mosquitto, `PUID` and `PGID` in the environment override `user`, and `UMASK_SET` sets the umask. A missing
/// `store_folder` is created first and given to that user, who may lack the right to create it.
pub(super) fn drop_root(user: Option<&str>, store_folder: Option<&Path>) -> Result<Option<String>, Failure> {
    if let Some(mask) = number_in_environment("UMASK_SET", 8)? {
        umask(Mode::from_bits_truncate(mask));
    }
    if !Uid::effective().is_root() {
        return Ok(None);
    }
    let account = Account::choose(user)?;
    if account.uid.is_root() {
        return Ok(Some("Warning: running as root. Name another `user` in the configuration.".into()));
    }
    if let Some(folder) = store_folder.filter(|folder| !folder.exists()) {
        let explain = |error| format!("cannot make the store's folder {}: {error}", folder.display());
        account.make_folder(folder).map_err(|error| failed(explain(error)))?;
    }
    account.assume().map(|()| None)
}

/// Becomes the folder's owner if the process is root's, so that a broker can use the files written there.
pub(super) fn become_owner_of(folder: &Path) -> Result<(), Failure> {
    match folder.metadata() {
        Ok(owner) if Uid::effective().is_root() && owner.uid() != 0 => {
            Account { uid: owner.uid().into(), gid: owner.gid().into(), name: None }.assume()
        }
        _ => Ok(()),
    }
}

struct Account {
    uid: Uid,
    gid: Gid,
    /// The name is needed to look up supplementary groups. A user id without an account has none.
    name: Option<CString>,
}

impl Account {
    fn choose(user: Option<&str>) -> Result<Self, Failure> {
        let gid = number_in_environment("PGID", 10)?.map(Gid::from_raw);
        let known = match number_in_environment("PUID", 10)?.map(Uid::from_raw) {
            Some(uid) => match User::from_uid(uid) {
                Ok(Some(known)) => known,
                _ => return Ok(Self { uid, gid: gid.unwrap_or(uid.as_raw().into()), name: None }),
            },
            None => look_up(user)?,
        };
        Ok(Self { uid: known.uid, gid: gid.unwrap_or(known.gid), name: CString::new(known.name).ok() })
    }

    fn make_folder(&self, folder: &Path) -> io::Result<()> {
        let folder = &std::path::absolute(folder)?;
        let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).mode(0o755).create(folder.parent().unwrap_or(folder))?;
        DirBuilder::new().mode(0o700).create(folder)?;
        // `components` drops a trailing slash, which would make even `lchown` follow a link put in its place.
        lchown(folder.components().as_path(), Some(self.uid.as_raw()), Some(self.gid.as_raw()))?;
        // Sync the new folders' names into their parents. The store does that only for folders that it creates.
        folder.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
    }

    /// The user id goes last, since only root may change groups.
    fn assume(&self) -> Result<(), Failure> {
        let groups = match &self.name {
            Some(name) => unistd::initgroups(name, self.gid),
            None => unistd::setgroups(&[self.gid]),
        };
        let outcome = groups.and_then(|()| unistd::setgid(self.gid)).and_then(|()| unistd::setuid(self.uid));
        outcome
            .map_err(|error| Failure::new(Exit::Process, format!("cannot become user {}: {error}", self.uid)))
    }
}

/// `user mosquitto` is Mosquitto's default, so it falls back to the other usual users as no `user` line does.
fn look_up(user: Option<&str>) -> Result<User, Failure> {
    let names = user.filter(|&name| name != USUAL_USERS[0]).map_or(USUAL_USERS.to_vec(), |name| vec![name]);
    match names.iter().find_map(|name| User::from_name(name).transpose()) {
        Some(Ok(user)) => Ok(user),
        // A container may have no /etc/passwd at all.
        None | Some(Err(Errno::ENOENT)) => {
            let (names, advice) =
                (names.join(" or "), "Name another `user`, set PUID, or do not start as root");
            Err(Failure::new(Exit::Invalid, format!("there is no user named {names}. {advice}")))
        }
        Some(Err(error)) => Err(Failure::new(Exit::Process, format!("cannot look up the user: {error}"))),
    }
}

fn number_in_environment(name: &str, radix: u32) -> Result<Option<u32>, Failure> {
    let Some(text) = env::var(name).ok().filter(|text| !text.is_empty()) else { return Ok(None) };
    let invalid = |error| Failure::new(Exit::Invalid, format!("{name} in the environment: {error}"));
    u32::from_str_radix(&text, radix).map(Some).map_err(invalid)
}
