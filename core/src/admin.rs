//! An operator's commands to a running broker.
//!
//! The driver hands in an [`Input::Command`](crate::Input::Command), and gets exactly one
//! [`Action::Reply`](crate::Action::Reply) for it unless the broker stops first. A change is logged, and is durable
//! before its reply.
//!
//! A command that may concern many messages or clients does one page of the work, and replies with a [`Cursor`] for the
//! next. So no command holds up traffic, and a driver cancels one by not going on.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use crate::Instant;
use crate::codec::SubscriptionOptions;
use crate::status::ClientStatus;

/// The name of the dead letters' queue.
pub const DEAD_LETTERS: &str = "$share/dead/$dead/#";

/// Something that an operator asks for.
///
/// A `queue` is a client identifier, a bridge's name, `$share/NAME/FILTER` or `queue:NUMBER`. A `source` is a
/// [`DeadLetter::source`](crate::DeadLetter::source), or the name of a bridge that no group has too; `None` stands for all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are described above")]
pub enum Command {
    /// Read a queue's messages, oldest first, and change nothing. It ends where the queue ended at first.
    Read { queue: String, from: Cursor },
    /// Delete a queue's messages, except those that a receiver may already have.
    Purge { queue: String },
    /// Give dead letters back to the group or bridge that gave them up.
    ReplayDeadLetters { source: Option<String>, from: Cursor },
    /// Delete dead letters.
    PurgeDeadLetters { source: Option<String>, from: Cursor },
    /// List the clients' sessions.
    ListClients { from: Cursor },
    /// Describe the session with this client identifier.
    ShowClient(String),
    /// End a client's connection with reason 0x98. Its will is published as if the connection were lost.
    DisconnectClient(String),
    /// Do that if the client is connected, and end its session. If it is a site, forget that too.
    DeleteClient(String),
    /// Make the bridge of this name try its parked topics now, and dial now if it is waiting to.
    RetryBridge(String),
    /// Make the bridge of this name send all its retained messages again.
    ResyncBridge(String),
    /// Make all that has happened so far durable.
    Sync,
}

/// Where a command goes on. The default is the start. It means nothing after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The number of the queue, as a bridge has several. It is 0 at the start.
    pub(crate) queue: u64,
    pub(crate) position: u64,
    /// Where the queue ended when the command reached it.
    pub(crate) end: u64,
}

/// The answer to a [`Command`] that has succeeded.
#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// To a command that has nothing to report.
    Done,
    /// To [`Command::Read`]. A page may be empty although more follow.
    Messages {
        /// Each is what [`Message::decode`](crate::Message::decode) reads.
        messages: Vec<Vec<u8>>,
        /// How many the whole queue holds now.
        total: u64,
        /// The time on the broker's clock, from which a message's age follows.
        now: Instant,
        /// `None` after the last page.
        next: Option<Cursor>,
    },
    /// To [`Command::DeleteClient`].
    Deleted {
        /// How many messages its session held, if it had one.
        messages: Option<u64>,
        /// Whether it was on the list of sites.
        was_site: bool,
    },
    /// To [`Command::Purge`].
    Purged {
        /// How many messages were deleted.
        deleted: u64,
        /// How many stay, because their delivery has begun.
        kept: u64,
    },
    /// To [`Command::ReplayDeadLetters`] and [`Command::PurgeDeadLetters`].
    DeadLetters(Progress),
    /// To [`Command::ListClients`].
    Clients {
        /// In no particular order.
        clients: Vec<ClientStatus>,
        /// `None` after the last page.
        next: Option<Cursor>,
    },
    /// To [`Command::ShowClient`].
    Client {
        /// Its connection and its queue.
        status: ClientStatus,
        /// The Session Expiry Interval in seconds; `u32::MAX` is for ever.
        expiry: u32,
        /// Each filter, with any `$share/NAME/`, and its options.
        subscriptions: Vec<(String, SubscriptionOptions)>,
    },
}

/// What one page of a replay or a purge of dead letters has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How many were put back or deleted.
    pub done: u64,
    /// The sources of which letters stay, each with their number, because that group or bridge is gone or no longer
    /// takes their topic.
    pub left: Vec<(String, u64)>,
    /// The group or bridge that has no room for the next letter. The driver may go on after a pause.
    pub full: Option<String>,
    /// Whether the command named a source that no group or bridge is called now. It may have letters all the same.
    pub is_source_unknown: bool,
    /// How many dead letters there are now, of all sources.
    pub total: u64,
    /// `None` after the last page.
    pub next: Option<Cursor>,
}

/// Why a [`Command`] has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// No queue has that name.
    NoSuchQueue,
    /// A client and a bridge, say, have the same name.
    AmbiguousQueue,
    /// No session has that client identifier.
    NoSuchClient,
    /// The client has a session, but no connection.
    NotConnected,
    /// No bridge has that name.
    NoSuchBridge,
    /// The store has no room for what the command would add.
    StoreIsFailing,
    /// The broker has been asked to stop.
    Stopping,
    /// The driver answers this in place of a broker that is not the active one.
    Standby,
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::NoSuchQueue => "no queue has that name",
            Self::AmbiguousQueue => "more than one queue has that name",
            Self::NoSuchClient => "no client has that identifier",
            Self::NotConnected => "that client is not connected",
            Self::NoSuchBridge => "no bridge has that name",
            Self::StoreIsFailing => "the store cannot be written",
            Self::Stopping => "the broker is stopping",
            Self::Standby => "this hub is a standby: run the command beside the active one",
        })
    }
}

impl core::error::Error for Error {}
