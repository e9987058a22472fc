use crate::slab::key;

key!(pub(crate) SessionId);
key!(pub(crate) GroupId);
key!(pub(crate) BridgeId);

/// Whose queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Session(SessionId),
    Group(GroupId),
}
