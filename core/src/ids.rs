//! The names by which the parts of the broker refer to each other.

use core::num::NonZeroU16;

use crate::collections::{Key, key};

key! {
    /// Names a connection. It includes a generation, so a late event cannot reach a new connection in the same slot.
    pub ConnectionId
}
key!(pub(crate) SessionId);
#[cfg(feature = "groups")]
key!(pub(crate) GroupId);
key!(pub(crate) BridgeId);
key!(pub(crate) FilterId);

/// Guards the code that only a broker with groups needs, so that a build without them leaves it out.
pub(crate) const HAS_GROUPS: bool = cfg!(feature = "groups");

/// A type with no values lets the compiler leave out every branch that has found a group.
#[cfg(not(feature = "groups"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(core::convert::Infallible);

#[cfg(not(feature = "groups"))]
impl Key for GroupId {
    fn wrap(_: crate::collections::RawKey) -> Self {
        unreachable!("this build has no groups")
    }

    fn raw(self) -> crate::collections::RawKey {
        match self.0 {}
    }
}

/// Names one of a bridge's parked topics.
pub(crate) type ParkedId = NonZeroU16;

/// Names one of the queues of a bridge's lanes.
#[cfg(feature = "lanes")]
pub(crate) type LaneQueueId = NonZeroU16;
/// A type with no values lets the compiler leave out every branch for a lane's queue.
#[cfg(not(feature = "lanes"))]
pub(crate) type LaneQueueId = core::convert::Infallible;

impl ConnectionId {
    /// A small number that no other open connection has, for a driver's table of sockets. It is reused
    /// once the driver has reported the connection closed or has been told to close it.
    pub fn index(self) -> usize {
        self.raw().index as usize
    }
}

/// Names a queue by its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Session(SessionId),
    Group(GroupId),
    /// A topic that the bridge with this session has parked.
    Parked(SessionId, ParkedId),
    /// A lane of the bridge with this session.
    Lane(SessionId, LaneQueueId),
}

impl Owner {
    /// The session that sends from this queue, unless it is a group's.
    #[inline]
    pub fn session(self) -> Option<SessionId> {
        match self {
            Self::Session(id) | Self::Parked(id, _) | Self::Lane(id, _) => Some(id),
            Self::Group(_) => None,
        }
    }
}
