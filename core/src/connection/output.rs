//! From packets to the bytes that the driver writes.

use alloc::vec::Vec;

use super::aliases::Alias;
use super::{Connection, Order, Receipt};
use crate::budget::Tier;
use crate::codec::{Ack, AckKind, Packet, PublishHeader, QoS, Reason, Violation, extension, property};
use crate::context::{Context, HAS_ADMIN};
use crate::journal::Commit;
use crate::message::SharedMessage;
use crate::{Action, Instant};

/// A peer that leaves this many bytes of replies unread is not going to read them.
const MOST_UNREAD_REPLIES: usize = 8 << 20;

/// What a Topic Alias can add to a packet.
const ALIAS_LEN: usize = 5;

/// The properties that are set anew on each hop: the expiry, the Subscription Identifier, the Topic Alias, and the
/// mark on a parked topic's oldest message.
pub(crate) type HopProperties = heapless::Vec<u8, { 13 + extension::OLDEST_BYTES.len() }>;

pub(crate) struct OutgoingPublish<'a> {
    /// The first part of its properties is left empty, for the [`HopProperties`].
    pub header: PublishHeader<'a>,
    /// The size of the whole packet, with those.
    pub size: usize,
    pub payload: &'a [u8],
    /// The message, if it is kept in memory anyway. A large payload is then sent from there and not copied.
    pub shared: Option<&'a SharedMessage>,
    pub is_marked_oldest: bool,
    pub order: Order,
    pub after: Commit,
}

impl Connection {
    /// Writes a PUBLISH, with a Topic Alias if one can be had. Returns false if there is no memory for it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn publish(
        &mut self,
        cx: &mut Context,
        publish: OutgoingPublish<'_>,
        hop: &mut HopProperties,
    ) -> bool {
        let OutgoingPublish { mut header, mut size, payload, .. } = publish;
        let (topic, peer, budget) = (header.topic, &self.parameters.peer, &mut cx.budget);
        let may_alias = peer.topic_aliases > 0 && size + ALIAS_LEN <= peer.max_packet_size as usize;
        let alias = may_alias
            .then(|| self.aliases.get_or_insert_default().alias_for(budget, topic, peer.topic_aliases));
        let alias = alias.flatten();
        if let Some(Alias::Known(number) | Alias::New(number)) = alias {
            property::put_number(hop, property::TOPIC_ALIAS, number.into());
            header.topic = if matches!(alias, Some(Alias::Known(_))) { [&[], &[]] } else { topic };
            size += ALIAS_LEN;
        }
        if publish.is_marked_oldest {
            hop.extend(extension::OLDEST_BYTES.iter().copied());
            size += extension::OLDEST_BYTES.len() + 2;
        }
        header.properties[0] = hop;
        let shared = publish.shared.filter(|_| payload.len() > budget.allowance());
        let copied = if shared.is_some() { &[] } else { payload };
        size -= payload.len() - copied.len();
        let tier = match self.outbox.len() {
            0 => Tier::Traffic,
            waiting => budget.tier(waiting + size, Tier::Backlog),
        };
        let order = (publish.order, cx.journal.pending(publish.after));
        let is_written = self.outbox.write(
            budget,
            order,
            (size, tier),
            shared,
            #[cfg_attr(not(target_os = "none"), inline(always))]
            |out| {
                header.encode(out);
                out.extend_from_slice(copied);
            },
        );
        if !is_written {
            return false;
        }
        // The commit is requested only after a successful write. Each commit wakes the senders that found no memory, so
        // if those requested one too, the store would sync in a loop.
        cx.journal.wait_for(publish.after);
        if let (Some(Alias::New(alias)), Some(aliases)) = (alias, &mut self.aliases) {
            aliases.assign(budget, alias, topic);
        }
        cx.counters.packets_sent += 1;
        self.notify(cx);
        true
    }

    /// Sends an acknowledgement once the commit `after` is durable.
    #[inline]
    pub fn acknowledge(&mut self, cx: &mut Context, ack: Ack, after: Commit) {
        let version = self.version();
        let order = if ack.kind == AckKind::PubRel { Order::PubRel } else { Order::Ack };
        if after > Commit::NONE && self.is_quiet_bridge(cx.now, after) {
            cx.journal.wait_without_hurry_for(after)
        } else {
            cx.journal.wait_for(after)
        }
        self.reply(cx, (order, after), Ack::MAX_LEN, |out| ack.encode(version, out));
    }

    /// Sends the PUBACK or PUBREC for a PUBLISH, if its QoS calls for one.
    #[inline]
    pub fn answer(&mut self, cx: &mut Context, receipt: Receipt, reason: Reason, after: Commit) {
        let kind = match receipt.qos {
            QoS::AtMostOnce => return,
            QoS::AtLeastOnce => AckKind::PubAck,
            QoS::ExactlyOnce => AckKind::PubRec,
        };
        self.acknowledge(cx, Ack { kind, packet_id: receipt.packet_id, reason }, after);
    }

    pub fn send_pubrel(&mut self, cx: &mut Context, packet_id: u16, after: Commit) {
        self.acknowledge(cx, Ack { kind: AckKind::PubRel, packet_id, reason: Reason::SUCCESS }, after);
    }

    /// Sends any other control packet.
    pub fn send(&mut self, cx: &mut Context, packet: Packet<'_>, after: Commit) {
        let order = match packet {
            Packet::PingReq | Packet::PingResp => Order::Ping,
            // A report must get out while the store fails, as that is what it may have to tell.
            Packet::Publish(publish) if HAS_ADMIN && publish.topic == extension::REPORT_TOPIC => Order::Ping,
            Packet::ConnAck(_) => Order::ConnAck,
            Packet::SubAck(..) | Packet::Publish(_) => Order::Barrier,
            _ => Order::Ack,
        };
        let mut bytes = Vec::new();
        packet.encode(self.version(), &mut bytes);
        if bytes.len() > self.peer().max_packet_size as usize {
            let violation = Violation::new(Reason::PACKET_TOO_LARGE, "a reply is too large for it");
            return cx.work.close(self.id, violation); // [MQTT-3.1.2-24]
        }
        cx.journal.wait_for(after);
        self.reply(cx, (order, after), bytes.len(), |out| out.extend_from_slice(&bytes));
    }

    #[inline]
    fn reply(
        &mut self,
        cx: &mut Context,
        (order, after): (Order, Commit),
        size: usize,
        encode: impl FnOnce(&mut Vec<u8>),
    ) {
        self.unread_replies += size;
        let order = (order, cx.journal.pending(after));
        let tier = if self.unread_replies <= cx.budget.allowance() { Tier::Control } else { Tier::Bulk };
        if self.unread_replies > MOST_UNREAD_REPLIES {
            cx.work.close(self.id, Violation::quota("it does not read its replies"));
        } else if self.outbox.write(&mut cx.budget, order, (size, tier), None, encode) {
            cx.counters.packets_sent += 1;
            self.notify(cx);
        } else {
            cx.work.close(self.id, Violation::NO_MEMORY);
        }
    }

    /// Tells the driver if there is output, and asks to hear of the next commit if packets wait for one.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn notify(&mut self, cx: &mut Context) {
        if self.output_since.is_none() && self.outbox.has_output() {
            self.output_since = Some(cx.now);
            cx.actions.push(Action::Send(self.id));
        }
        if !self.is_awaiting_commit && self.outbox.awaits_commit() {
            self.is_awaiting_commit = true;
            cx.awaiting_commit.push(self.id);
        }
    }

    /// Lets out the packets whose commits have become durable.
    pub(super) fn committed(&mut self, cx: &mut Context) {
        // The peer could not acknowledge what it had not been sent.
        if self.outbox.holds_back_requests() {
            self.restart_ack_clock(cx.now);
        }
        self.outbox.committed(&mut cx.budget, cx.journal.durable());
        self.is_awaiting_commit = false;
        self.note_commit(cx.now);
        self.notify(cx);
    }

    /// The driver has written the first `count` bytes of the output. Returns since when there has been output.
    pub fn sent(&mut self, cx: &mut Context, count: usize) -> Instant {
        self.outbox.consume(&mut cx.budget, count);
        cx.counters.bytes_sent += count as u64;
        self.unread_replies =
            if self.outbox.len() == 0 { 0 } else { self.unread_replies.saturating_sub(count) };
        self.close_if_flushed(cx);
        self.output_since.unwrap_or(cx.now)
    }

    /// Called after a write, once the outbox has been refilled. The driver comes back by itself for any output that is
    /// there by then, and has to be told of later output.
    pub fn write_is_over(&mut self) {
        self.output_since.take_if(|_| !self.outbox.has_output());
    }
}
