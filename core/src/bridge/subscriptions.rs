//! Keeps a bridge's subscriptions on the remote broker in step with its rules.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::liveness::{Liveness, PingNumber};
use crate::Instant;
use crate::codec::{QoS, Reason};
use crate::config::{self, Way};
use crate::context::{Context, HAS_ADMIN};
use crate::journal::Journal;
use crate::log::Escaped;
use crate::store::Record;
use crate::topic::{self, Filter};

/// A SUBSCRIBE, or with no QoS an UNSUBSCRIBE. Each has one filter, as some brokers take no more.
#[derive(Clone, PartialEq)]
pub(super) struct Request {
    pub filter: String,
    pub qos: Option<QoS>,
}

impl fmt::Display for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.qos.is_some() { "SUBSCRIBE to" } else { "UNSUBSCRIBE from" };
        write!(out, "{verb} '{}'", Escaped(&self.filter))
    }
}

struct Pending {
    request: Request,
    packet_id: u16,
    sent_at: Instant,
    /// The first ping after the request. Until that ping is answered, the request may still be on its way.
    ping: PingNumber,
    is_repeat: bool,
}

#[derive(Default)]
pub(super) struct Subscriptions {
    /// The filters to which the remote session may be subscribed. They are stored, so that a rule which is
    /// removed while the broker is stopped is unsubscribed too.
    known: Vec<String>,
    /// The filters that no rule asks for any more. The remote broker may still have queued messages for them.
    dropped: Vec<String>,
    /// The known filters whose retained messages have yet to be asked for, by a SUBSCRIBE that is granted.
    unfetched: Vec<String>,
    /// The requests that have been sent on this link.
    asked: Vec<Request>,
    pending: Vec<Pending>,
    has_suback: bool,
    /// The filters whose last SUBSCRIBE on this link was refused.
    refused: Vec<(String, Reason)>,
}

fn record(session: u64, filter: &str) -> Record<'_> {
    Record::RemoteFilter { session, filter: filter.as_bytes() }
}

fn is_wanted(config: &config::Bridge, filter: &str) -> bool {
    config.rules.iter().any(|rule| rule.covers(Way::In) && rule.remote_filter() == filter)
}

impl Subscriptions {
    pub fn recover(&mut self, filter: &str) {
        self.known.push(filter.into());
    }

    pub fn link_came_up(&mut self) {
        (self.asked, self.pending, self.has_suback) = Default::default();
        if HAS_ADMIN {
            self.refused.clear();
        }
    }

    pub fn session_was_lost(&mut self) {
        self.unfetched = self.known.clone();
    }

    fn is_known(&self, filter: &str) -> bool {
        self.known.iter().any(|known| known == filter)
    }

    /// Whether the remote session has had this filter ever since its retained messages were fetched.
    pub fn is_fetched(&self, filter: &str) -> bool {
        self.is_known(filter) && !self.unfetched.iter().any(|unfetched| unfetched == filter)
    }

    /// Makes the bridge subscribe to a filter again, and fetch its retained messages.
    pub fn fetch_again(&mut self, filter: &str) {
        self.asked.retain(|request| request.filter != filter);
        if self.is_fetched(filter) {
            self.unfetched.push(filter.into());
        }
    }

    /// The requests that the rules call for and that this link has not sent yet. Old filters are unsubscribed last, so
    /// that no message which matches both an old and a new rule is missed.
    pub fn requests(&mut self, config: &config::Bridge) -> Vec<Request> {
        for filter in &self.known {
            if !self.dropped.contains(filter) {
                self.dropped.push(filter.clone());
            }
        }
        self.dropped.retain(|filter| !is_wanted(config, filter));
        let of_rules = config.rules.iter().filter_map(|rule| {
            let (filter, qos) = (rule.remote_filter(), rule.covers(Way::In).then_some(rule.qos()));
            (qos.is_some() || !(is_wanted(config, filter) || self.is_known(filter)))
                .then(|| Request { filter: filter.into(), qos })
        });
        let outdated = self.known.iter().filter(|filter| !is_wanted(config, filter));
        let mut requests: Vec<_> =
            of_rules.chain(outdated.map(|filter| Request { filter: filter.clone(), qos: None })).collect();
        requests.retain(|request| request.qos.is_some() || config.attempt_unsubscribe);
        self.pending.retain(|pending| requests.contains(&pending.request));
        let asked = core::mem::replace(&mut self.asked, requests.clone());
        requests.retain(|request| !asked.contains(request));
        requests
    }

    pub fn sent(
        &mut self,
        cx: &mut Context,
        session: u64,
        request: Request,
        packet_id: u16,
        ping: PingNumber,
    ) {
        if request.qos.is_some() && !self.is_known(&request.filter) {
            cx.journal.put(record(session, &request.filter));
            self.known.push(request.filter.clone());
            self.unfetched.push(request.filter.clone());
        }
        let is_repeat = self.pending.extract_if(.., |pending| pending.request == request).count() > 0;
        self.pending.push(Pending { request, packet_id, sent_at: cx.now, ping, is_repeat });
    }

    /// Returns the request that a SUBACK or UNSUBACK answers. A request stays pending, to be repeated, if the remote
    /// broker may only have been full. That covers every refusal in MQTT 3, which has one code for all.
    pub fn answered(&mut self, packet_id: u16, reason: Reason) -> Option<Request> {
        let at = self.pending.iter().position(|pending| pending.packet_id == packet_id)?;
        self.has_suback |= self.pending[at].request.qos.is_some();
        if HAS_ADMIN {
            let Request { filter, qos } = &self.pending[at].request;
            self.refused.retain(|(refused, _)| refused != filter);
            self.refused.extend((qos.is_some() && reason.is_error()).then(|| (filter.clone(), reason)));
        }
        if matches!(reason, Reason::QUOTA_EXCEEDED | Reason::UNSPECIFIED) {
            self.pending[at].is_repeat = true;
            return Some(self.pending[at].request.clone());
        }
        let request = self.pending.remove(at).request;
        self.unfetched.retain(|filter| reason.is_error() || *filter != request.filter);
        Some(request)
    }

    /// The refused filters that a rule still asks for.
    pub fn refused(&self, config: &config::Bridge) -> Vec<(String, Reason)> {
        self.refused.iter().filter(|(filter, _)| is_wanted(config, filter)).cloned().collect()
    }

    pub fn forget(&mut self, journal: &mut Journal, session: u64, filter: &str) {
        for filter in self.known.extract_if(.., |known| known == filter) {
            journal.delete(record(session, &filter));
        }
    }

    pub fn forget_all(&mut self, journal: &mut Journal, session: u64) {
        self.known.drain(..).for_each(|filter| _ = journal.delete(record(session, &filter)));
    }

    pub fn is_repeat(&self, packet_id: u16) -> bool {
        self.pending.iter().any(|pending| pending.packet_id == packet_id && pending.is_repeat)
    }

    pub fn has_been_answered(&self) -> bool {
        self.has_suback
    }

    /// Whether a SUBSCRIBE has yet to be answered or repeated.
    pub fn awaits_suback(&self) -> bool {
        self.pending.iter().any(|pending| !pending.is_repeat && pending.request.qos.is_some())
    }

    /// The oldest request that has been sent once, and awaits its answer.
    pub fn awaited(&self) -> Option<&Request> {
        self.pending.iter().find(|pending| !pending.is_repeat).map(|pending| &pending.request)
    }

    /// The oldest SUBSCRIBE that the remote broker has read and not granted, with the time to repeat it.
    pub fn next_repeat(&self, liveness: &Liveness) -> Option<(Instant, &Request)> {
        let pending = self.pending.iter().find(|pending| pending.request.qos.is_some())?;
        liveness.has_answered(pending.ping).then_some(())?;
        Some((pending.sent_at + liveness.keep_alive(), &pending.request))
    }

    /// Whether a topic on the remote broker comes in only because of a rule that is gone.
    #[inline]
    pub fn is_outdated(&self, config: &config::Bridge, topic: &[u8]) -> bool {
        let mut dropped = self.dropped.iter().filter_map(|filter| Filter::parse(filter.as_bytes()));
        dropped.any(|filter| topic::matches(filter.pattern, topic))
            && config.rules.iter().all(|rule| rule.carry(Way::In, topic).is_none())
    }
}
