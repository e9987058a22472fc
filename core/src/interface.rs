//! What passes between a [`Broker`](crate::Broker) and its driver.

use alloc::boxed::Box;
use alloc::string::String;

use crate::admin;
use crate::config::{Address, Config, ListenerId, Secret};
use crate::ids::{BridgeId, ConnectionId};
use crate::log::Level;
use crate::store::{Batch, Load, Loaded};

/// Who is at the other end of an accepted connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peer<'a> {
    /// The listener that accepted it.
    pub listener: ListenerId,
    /// The peer's address, for the log.
    pub address: &'a str,
    /// A user name that the transport has proved, as a client certificate does. It replaces the one
    /// in CONNECT, and no password is checked.
    pub identity: Option<&'a str>,
}

/// Something that happened. An input about a connection that is gone is ignored.
#[derive(Debug)]
pub enum Input<'a> {
    /// The [deadline](crate::Broker::deadline) has come, and a new turn of work begins. Harmless at any other time.
    Tick,
    /// Bytes were read, split anywhere.
    Received(ConnectionId, &'a [u8]),
    /// An [`Action::Dial`] succeeded.
    Dialled(ConnectionId),
    /// The same, with a password for this link's CONNECT in place of the configured one.
    DialledWithPassword(ConnectionId, &'a Secret),
    /// The connection ended or could not be dialled: with the error in plain words, or `None` if the
    /// peer closed it in good order. No [`Action::Close`] follows.
    Closed(ConnectionId, Option<&'a str>),
    /// The answer to an [`Action::Authenticate`].
    Authenticated(LoginTicket, Verdict),
    /// Every batch up to the one with this [number](Batch::number) is durable.
    Stored(u64),
    /// The answer to an [`Action::Load`].
    Loaded(Loaded),
    /// The store's condition changed.
    StoreHealth(crate::store::Health),
    /// The store's size or sync times changed. If a store never reports this, the broker assumes that it keeps a
    /// separate copy of each message for each queue.
    StoreUsage(crate::status::StoreUsage),
    /// The driver publishes in the broker's own name at QoS 0, as `log_dest topic` does.
    Announce {
        /// A topic name, which may be under `$SYS`.
        topic: &'a str,
        /// The message.
        payload: &'a [u8],
    },
    /// An operator's command, with a number of the driver's choice that its [`Action::Reply`] repeats.
    #[cfg(feature = "admin")]
    Command(u64, admin::Command),
    /// A new configuration. Queues are kept, and so are the links of unchanged bridges.
    Reconfigure(Box<Config>),
    /// Disconnect everybody and store what is left. [`Action::Stopped`] tells when that is done.
    Stop,
}

/// Something for the driver to do.
#[derive(Debug)]
pub enum Action {
    /// The connection has [output](crate::Broker::output). The broker does not repeat this: if some output is left
    /// after a write, the driver must write it when the socket has room.
    Send(ConnectionId),
    /// Close the socket, or give up dialling it. The broker has already forgotten it.
    Close(ConnectionId),
    /// Stop reading, while the broker, the disk or a login catches up. Bytes already read may still be handed in.
    Pause(ConnectionId),
    /// Read again.
    Resume(ConnectionId),
    /// Open a bridge's connection, and answer with [`Input::Dialled`] or [`Input::Closed`].
    Dial {
        /// The id of the new connection.
        connection: ConnectionId,
        /// The bridge's name.
        bridge: String,
        /// The remote broker's address.
        address: Address,
    },
    /// Check a password, and answer with [`Input::Authenticated`].
    Authenticate(Login),
    /// Apply a batch to the store, and answer with [`Input::Stored`] once it is durable.
    Store(Batch),
    /// Read from a queue, after applying every earlier batch, and answer with [`Input::Loaded`].
    Load(Load),
    /// The answer to the operator's command with this number.
    Reply(u64, Box<Result<admin::Reply, admin::Error>>),
    /// Log a line. Clients' text in it is escaped, and it holds no secret.
    Log(Level, String),
    /// After [`Input::Stop`]: every connection is closed and every batch has been handed out. Sync the
    /// store and leave.
    Stopped,
}

/// What a driver wants memory for. As [`memory_limit`](crate::config::Limits::memory_limit) comes near, these are
/// refused in the order in which they are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// Output for a slow reader, which could wait in the broker instead.
    Output,
    /// One more connection.
    Connection,
    /// Input that cannot be handed in yet, such as a part of a TLS record.
    Input,
    /// A bridge's link, or one of a few connections that may have come to drain a queue.
    Essential,
}

/// Whether two Hikyakus have agreed to compress a connection. The driver does the compressing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// They have not.
    #[default]
    Off,
    /// A bridge has asked for it. What follows the CONNACK may be compressed, so hand in no byte beyond that packet.
    Offered,
    /// All that follows CONNECT and CONNACK is one raw DEFLATE stream each way.
    On,
}

impl Compression {
    /// What the broker sets aside of `memory_limit` for the driver's two streams, from the offer on.
    pub const MEMORY: usize = 64 << 10;
}

/// A login to check.
#[derive(Debug)]
pub struct Login {
    /// Pass this back in [`Input::Authenticated`].
    pub ticket: LoginTicket,
    /// The listener whose passwords apply.
    pub listener: ListenerId,
    /// The client identifier.
    pub client_id: String,
    /// The user name.
    pub username: String,
    /// The password, if one was sent.
    pub password: Option<Secret>,
}

/// Ties an [`Input::Authenticated`] to its [`Login`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginTicket {
    pub(crate) subject: LoginSubject,
    /// The number of reloads so far. An answer from before a reload says nothing about the new passwords.
    pub(crate) configuration: u32,
    pub(crate) matched_entry: Option<u64>,
}

impl LoginTicket {
    /// For a [`Login`] that the driver makes itself. The broker ignores an answer to it.
    pub const DETACHED: Self = Self { subject: LoginSubject::Nobody, configuration: 0, matched_entry: None };

    /// The number from an earlier [`Verdict::Matched`], if this login is a repeated check after a reload. The login
    /// then has no password, and should pass if the user's entry in the password file still has this number.
    pub fn matched_entry(self) -> Option<u64> {
        self.matched_entry
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoginSubject {
    Nobody,
    Client(ConnectionId),
    Bridge(BridgeId),
}

/// The result of checking a [`Login`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The password is right. The broker keeps it, to ask again after a reload.
    Accepted,
    /// The password matches a stored entry. The broker keeps only this number, which should change whenever that
    /// entry does, and [gives it back](LoginTicket::matched_entry) after a reload.
    Matched(u64),
    /// The password is wrong, or the user is unknown.
    Rejected,
    /// Too many checks are waiting. A new client is told that the server is busy.
    Busy,
}
