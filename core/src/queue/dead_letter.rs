//! What a group or bridge gives up is published again under `$dead/`, where a built-in group keeps it. In a build
//! without groups a session does.

use alloc::string::ToString;

use core::fmt::{self, Display};

use crate::acl::is_dead_letter;

use crate::codec::{QoS, Reason};
use crate::context::{Context, HAS_ADMIN};
use crate::dead_letter::valid_text;
use crate::log::Escaped;
use crate::status::{Loss, ParkReason};
use crate::{DeadLetter, Message};

/// Why a message was given up. The dead letter carries this as its user property `reason`.
#[derive(Clone, Copy)]
pub(crate) enum DeadLetterReason {
    Attempts,
    Refused(Reason),
    /// Its topic was parked, and the bridge was full.
    Parked(ParkReason),
    GroupEnded,
    SessionEnded,
    TooLarge,
    Denied,
}

impl Display for DeadLetterReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Refused(reason) => return ParkReason::Refused(*reason).fmt(out),
            Self::Parked(reason) => return reason.fmt(out),
            Self::Attempts => "every attempt failed",
            Self::GroupEnded => "the group ended",
            Self::SessionEnded => "its member's session ended",
            Self::TooLarge => "too large",
            Self::Denied => "not authorised",
        })
    }
}

impl DeadLetterReason {
    /// Publishes a message under `$dead/SOURCE/TOPIC`. `letter` says who gives it up. Returns false if it was
    /// a dead letter already, and so is lost.
    #[cold]
    pub fn publish(
        self,
        cx: &mut Context,
        owner: &dyn Display,
        letter: DeadLetter<'_>,
        message: Message<'_>,
    ) -> bool {
        let is_logged = match self {
            // A group that ends logs one line, however much it held.
            Self::GroupEnded => false,
            Self::Parked(_) => cx.may_log_topic(),
            _ => true,
        };
        if is_logged {
            log!(cx, Warning, "A message on '{}' for {owner} is given up: {self}.", Escaped(message.topic));
        }
        if is_dead_letter(message.topic) {
            cx.lose(Loss::DeadLetter, 1);
            return false;
        }
        let (topic, reason, properties) = (valid_text(message.topic), &self.to_string(), message.properties);
        let (topic, properties) = &DeadLetter { topic, reason, properties, ..letter }.write();
        let qos = QoS::AtLeastOnce;
        cx.counters.dead_letters += 1;
        if HAS_ADMIN {
            cx.incidents.add_dead_letter(cx.now, letter.source, message.topic, reason.clone());
        }
        cx.publish(&Message { topic, properties, qos, retain: false, expiry: None, ..message });
        true
    }
}
