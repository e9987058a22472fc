//! Commands for a running broker, which reach it through its control socket.
//!
//! The command's process only sends its [`Request`] and prints what comes back. The broker gives each connection a
//! thread, which asks the core for one page at a time and writes it to the socket before it asks for the next. So a
//! slow or stuck command holds up nothing but itself.

mod call;
mod clients;
mod frame;
mod job;
mod queues;
mod server;
mod table;

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(super) use self::call::Call;
pub(super) use self::server::listen;
use super::{Failure, failed};
use crate::config::{Settings, Source};
use crate::store;

/// The socket's name in the store's folder.
const SOCKET: &str = "hikyaku.socket";

/// What a command asks of the broker.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Dead(Dead),
    Client(Client),
    Bridge(Bridge),
    Health,
    Export {
        queue: String,
    },
    Purge {
        queue: String,
    },
    /// The folder is only for the log: the command writes it.
    Backup {
        to: String,
    },
}

#[derive(clap::Subcommand, Serialize, Deserialize)]
pub(super) enum Dead {
    /// List them, oldest first, and take none out
    List {
        /// Print one JSON object for each, with its payload
        #[arg(long)]
        json: bool,
    },
    /// Give them back to the group or bridge that gave them up
    Replay {
        /// Only those of the group or bridge with this name
        name: Option<String>,
    },
    /// Delete them
    Purge {
        /// Only those of the group or bridge with this name
        name: Option<String>,
    },
}

#[derive(clap::Subcommand, Serialize, Deserialize)]
pub(super) enum Client {
    /// List all that are connected or have a session
    List {
        /// Print one JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Show one's connection, queue and subscriptions
    Show {
        /// Its client identifier
        id: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// End one's connection, and keep its session
    Disconnect {
        /// Its client identifier
        id: String,
    },
    /// End one's connection and its session, with its subscriptions and queue
    Delete {
        /// Its client identifier, or those of several
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

#[derive(clap::Subcommand, Serialize, Deserialize)]
pub(super) enum Bridge {
    /// Try its parked topics now, and dial now if it is waiting to
    Retry {
        /// Its `connection` name
        name: String,
    },
    /// Send all its retained messages again
    Resync {
        /// Its `connection` name
        name: String,
    },
}

// The arguments of a command for a running broker. A doc comment here would replace that command's help.
#[derive(clap::Args)]
pub(super) struct Command<T: clap::Subcommand> {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    job: T,
}

impl<T: clap::Subcommand> Command<T> {
    pub fn run(self, request: fn(T) -> Request, out: &mut impl Write) -> Result<(), Failure> {
        self.target.ask(&request(self.job), out)
    }
}

// The flags that say which broker a command is for.
#[derive(clap::Args)]
pub(super) struct Target {
    /// The broker's configuration file
    #[arg(short = 'c', long = "config-file", value_name = "FILE", global = true)]
    file: Option<PathBuf>,
    /// The broker's port, if it was started with -p
    #[arg(short, long, global = true)]
    port: Option<u16>,
    /// The store's folder, in place of the one that the configuration leads to
    #[arg(long, value_name = "FOLDER", global = true, conflicts_with_all = ["file", "port"])]
    dir: Option<PathBuf>,
}

/// Where a broker can be found.
pub(super) struct Location {
    pub socket: Option<PathBuf>,
    pub settings: Settings,
}

impl Target {
    /// Sends a request to the running broker, and prints its answer.
    pub fn ask(self, request: &Request, out: &mut impl Write) -> Result<(), Failure> {
        let Some(socket) = self.locate()?.socket else {
            return Err(failed(
                "a broker with `persistence false` or `persistence_url` takes commands only if `control_socket` is set",
            ));
        };
        let Some(call) = Call::connect(&socket)? else {
            return Err(failed(format!(
                "no broker is listening on {}: start it, or name its configuration with -c FILE",
                socket.display()
            )));
        };
        call.print(request, out)
    }

    pub fn locate(self) -> Result<Location, Failure> {
        let source = Source { file: self.file, ports: Vec::from_iter(self.port), ..Source::default() };
        let mut settings = source.read()?.settings;
        settings.persistence.location = self.dir.or(settings.persistence.location);
        Ok(Location { socket: socket_of(&settings)?, settings })
    }
}

fn socket_of(settings: &Settings) -> Result<Option<PathBuf>, store::Error> {
    match &settings.control_socket {
        Some(path) => Ok(Some(path.clone())),
        None => Ok(settings.store()?.map(|store| socket_in(&store.folder))),
    }
}

fn socket_in(folder: &Path) -> PathBuf {
    folder.join(SOCKET)
}
