//! Numbers, times and causes, formatted for people.

use hikyaku_core::codec::Reason;
use hikyaku_core::status::ParkReason;
#[cfg(feature = "program")]
pub(crate) use hikyaku_core::status::format::{bytes, counted, duration, number};

/// Every value that [`park_cause`] can return.
pub(super) const PARK_CAUSES: [&str; 5] = ["quota", "denied", "refused", "hung_up", "unanswered"];

/// Why a topic is parked, in one word for a label or a script.
pub(crate) fn park_cause(reason: ParkReason) -> &'static str {
    let [quota, denied, refused, hung_up, unanswered] = PARK_CAUSES;
    match reason {
        ParkReason::Refused(Reason::QUOTA_EXCEEDED) => quota,
        ParkReason::Refused(Reason::NOT_AUTHORIZED) => denied,
        ParkReason::Refused(_) => refused,
        ParkReason::HungUp => hung_up,
        ParkReason::Unanswered => unanswered,
    }
}
