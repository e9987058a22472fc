//! The verdict of `/health` and of `hikyaku health`.

use hikyaku_core::status::{Role, Status};

/// A word for a healthy broker, or else what is wrong with it. A bridge that is down does not count, because a restart
/// would not mend its link.
pub(crate) fn health(status: &Status) -> Result<&'static str, &'static str> {
    match status {
        Status { role: Role::Standby, .. } => Ok("standby"),
        Status { role: Role::Disconnected, .. } => Err("This standby cannot use the store."),
        Status { store: Some(store), .. } if !store.writable => Err("The store cannot be written."),
        _ => Ok("ok"),
    }
}
