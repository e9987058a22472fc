//! The broker's figures under `$SYS/broker/`.

use alloc::format;

use super::Broker;
use crate::Message;
use crate::codec::QoS;
use crate::timers::{Alarm, Timer};

#[derive(Default)]
pub(super) struct Sys {
    alarm: Alarm,
}

impl Broker {
    /// Called at the start and after each reload.
    pub(super) fn configure_sys(&mut self) {
        self.cx.timers.cancel(&mut self.sys.alarm, Timer::Sys);
        if self.cx.config.sys_interval.is_some() {
            self.cx.timers.set(&mut self.sys.alarm, Timer::Sys, self.cx.now);
        }
    }

    pub(super) fn sys_timer(&mut self) {
        self.sys.alarm = Alarm::default();
        let Some(interval) = self.cx.config.sys_interval.filter(|_| self.cx.life.is_running()) else {
            return;
        };
        let status = self.status();
        self.publish_figure("uptime", &format!("{} seconds", status.uptime.as_secs()));
        self.publish_figure("clients/connected", &format!("{}", status.clients_connected));
        self.publish_figure("publish/messages/received", &format!("{}", status.counters.messages_received));
        self.cx.timers.set(&mut self.sys.alarm, Timer::Sys, self.cx.now.plus_secs(interval.as_secs().max(1)));
    }

    /// Publishes a figure if it has changed.
    fn publish_figure(&mut self, name: &str, value: &str) {
        let topic = format!("$SYS/broker/{name}");
        if self.retained.get(topic.as_bytes()).is_none_or(|old| old.get().payload != value.as_bytes()) {
            self.announce(
                topic.as_bytes(),
                value.as_bytes(),
                Message { qos: QoS::ExactlyOnce, retain: true, ..Message::default() },
            );
        }
    }
}
