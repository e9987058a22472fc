//! Where the store is.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Error;

/// Where a broker's store is, and how it syncs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// It is made if it is missing, and may hold other files too.
    pub folder: PathBuf,
    /// `persistence_sync`; see [`StoreThread::spawn`](super::StoreThread::spawn).
    pub sync_interval: Option<Duration>,
    /// A Mosquitto database to import on the first start, if it is there.
    pub import: Option<PathBuf>,
}

impl Settings {
    /// The settings for a `persistence_location`. Without one the folder is `$STATE_DIRECTORY`, else
    /// `hikyaku/{first_port}` in `$XDG_STATE_HOME` or in the platform's usual place. Nothing is made yet.
    pub fn new(location: Option<&Path>, first_port: u16) -> Result<Self, Error> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        // systemd lists every `StateDirectory=` of the unit.
        let service = || env::split_paths(&variable("STATE_DIRECTORY")?).next();
        let state_home = || variable("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let own = || Some(state_home().or_else(usual_place)?.join("hikyaku").join(first_port.to_string()));
        let folder = location.map(PathBuf::from).or_else(service).or_else(own).ok_or(Error::NoFolder)?;
        let import = location.unwrap_or(Path::new("")).join("mosquitto.db");
        Ok(Self { folder, sync_interval: None, import: Some(import) })
    }
}

fn usual_place() -> Option<PathBuf> {
    // Root's home is out of reach once the broker has become another user.
    #[cfg(unix)]
    if rustix::process::geteuid().is_root() {
        return Some("/var/lib".into());
    }
    let within_home = match env::consts::OS {
        "macos" => "Library/Application Support",
        "windows" => r"AppData\Local",
        _ => ".local/state",
    };
    Some(env::home_dir()?.join(within_home))
}
