use hikyaku_core::codec::QoS;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// 50 publishers, each with a subscriber of its own
    StreamQ0,
    /// The same at QoS 1
    StreamQ1,
    /// The same at QoS 2
    StreamQ2,
    /// 5 publishers, and 500 subscribers that get everything
    FanoutQ0,
    /// 100 publishers, and a group of 10
    GroupQ1,
    /// stream-q0 beside 100,000 filters that match nothing
    Wildcards,
    /// 10 pairs, with payloads of 16 KiB
    #[value(name = "large-16k")]
    Large,
    /// 2,000 pairs, each with one message at a time
    SparseQ1,
    /// stream-q1 with persistent subscribers
    DurableQ1,
    /// group-q1 with persistent members
    DurableGroupQ1,
    /// fanout-q0 at QoS 1, with persistent subscribers
    DurableFanoutQ1,
    /// 10,000 publishers, each with one message at a time, and a group of 100 persistent members
    DurableFleetQ1,
    /// 50 sensors and a group of 3 persistent workers, for use with --subscriber-port
    WholeJob,
    /// 10 pairs, for use with --subscriber-port
    BridgeQ1,
    /// One pair, with one message at a time
    Latency,
    /// The memory of 15,000 subscribers that get nothing
    Idle,
}

/// Who subscribes to what.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    Pairs,
    Everybody,
    Group,
}

pub struct Shape {
    pub audience: Audience,
    pub publishers: usize,
    pub subscribers: usize,
    pub qos: QoS,
    /// Undelivered messages of one publisher.
    pub window: u64,
    pub payload_len: usize,
    pub idle_filters: usize,
    pub is_persistent: bool,
}

impl Workload {
    pub fn shape(self) -> Shape {
        use QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
        let pairs = |count, qos, window| Shape {
            audience: Audience::Pairs,
            publishers: count,
            subscribers: count,
            qos,
            window,
            payload_len: 64,
            idle_filters: 0,
            is_persistent: false,
        };
        let durable_group = |publishers, subscribers, window| Shape {
            audience: Audience::Group,
            subscribers,
            is_persistent: true,
            ..pairs(publishers, AtLeastOnce, window)
        };
        match self {
            Self::StreamQ0 => pairs(50, AtMostOnce, 200),
            Self::StreamQ1 => pairs(50, AtLeastOnce, 100),
            Self::StreamQ2 => pairs(50, ExactlyOnce, 100),
            Self::FanoutQ0 => {
                Shape { audience: Audience::Everybody, subscribers: 500, ..pairs(5, AtMostOnce, 20) }
            }
            Self::GroupQ1 => {
                Shape { audience: Audience::Group, subscribers: 10, ..pairs(100, AtLeastOnce, 20) }
            }
            Self::Wildcards => Shape { idle_filters: 100_000, ..pairs(50, AtMostOnce, 200) },
            Self::Large => Shape { payload_len: 16 << 10, ..pairs(10, AtMostOnce, 16) },
            Self::SparseQ1 => pairs(2000, AtLeastOnce, 1),
            Self::DurableQ1 => Shape { is_persistent: true, ..pairs(50, AtLeastOnce, 100) },
            Self::DurableGroupQ1 => durable_group(100, 10, 20),
            Self::DurableFanoutQ1 => {
                Shape { qos: AtLeastOnce, is_persistent: true, ..Self::FanoutQ0.shape() }
            }
            Self::DurableFleetQ1 => durable_group(10_000, 100, 1),
            // Its windows, and what is delivered but not yet acknowledged, fit into Mosquitto's default queue of 1,000.
            Self::WholeJob => durable_group(50, 3, 16),
            Self::BridgeQ1 => pairs(10, AtLeastOnce, 100),
            Self::Latency => pairs(1, AtMostOnce, 1),
            Self::Idle => Shape { publishers: 0, ..pairs(15_000, AtMostOnce, 1) },
        }
    }
}

impl Shape {
    /// How many subscribers get each message.
    pub fn copies(&self) -> u64 {
        if self.audience == Audience::Everybody { self.subscribers as u64 } else { 1 }
    }

    /// A publisher's share of `distinct` topics, and at least one.
    pub fn topics(&self, publisher: usize, distinct: usize) -> Vec<String> {
        let name = |leaf: &str| format!("site/{}/device/{publisher}/{leaf}", publisher % 10);
        match distinct / self.publishers.max(1) {
            0 | 1 => vec![name("reading")],
            share => (0..share).map(|n| name(&format!("r{n}"))).collect(),
        }
    }

    pub fn filters(&self, subscriber: usize, distinct: usize) -> Vec<String> {
        let idle = (0..self.idle_filters / self.subscribers)
            .map(|n| format!("site/+/device/{subscriber}/other{n}/#"));
        let live = match self.audience {
            Audience::Pairs => self.topics(subscriber, distinct),
            Audience::Everybody => vec!["site/+/device/+/+".into()],
            Audience::Group => vec!["$share/workers/site/#".into()],
        };
        idle.chain(live).collect()
    }
}
