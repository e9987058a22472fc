//! Counts of the rare paths, to show that the seeds reach them.

use std::fmt;

macro_rules! marks {
    ($($mark:ident = $text:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Mark {
            $($mark,)*
        }

        const NAMES: &[&str] = &[$($text),*];
    };
}

marks! {
    Delivered = "a client or an incoming bridge took a message",
    Bridged = "a bridge passed a message on",
    Redelivered = "a message was sent again",
    Takeover = "a session was taken over",
    KeepAliveTimeout = "a silent client was timed out",
    ResumedInQoS2 = "a session resumed in the middle of QoS 2",
    QoS2Repeated = "a publisher repeated a QoS 2 message",
    RemoteSessionLostInQoS2 = "a bridge's remote broker lost the session in the middle of QoS 2",
    FailedBack = "a bridge went back to its primary address",
    MemberLeftWithWork = "a member left its group with messages in flight",
    GroupDeadLetter = "a group's dead letter was read",
    BridgeDeadLetter = "a bridge's dead letter was read",
    WillOwed = "a will fell due",
    RetainedAudited = "a retained message was read back",
    WriteDenied = "the ACL denied a publish",
    ReadDenied = "the ACL denied a queued message",
    TooLarge = "a message was too large for its receiver",
    Expired = "a message expired",
    SessionExpired = "a session expired",
    SessionFull = "a full queue dropped a new message",
    OldestDropped = "a full queue dropped its oldest",
    Refused = "a publisher was told of a refusal",
    GroupFull = "a full group refused a message",
    BridgeFull = "a full bridge refused a message",
    Waited = "a publisher waited for room",
    WaitedForStore = "a publisher waited for a failing store",
    Overflowed = "a connection ended with more messages waiting than its Receive Maximum",
    Abandoned = "a publisher deleted its messages after a hang-up",
    RepeatedOnLink = "a bridge repeated a message on the link that had not answered it",
    ProtocolRefused = "a remote broker refused a protocol",
    Banned = "a remote broker did not take a topic",
    ThrottledByReason = "a remote broker throttled with a reason code",
    ThrottledByHangUp = "a remote broker throttled by hanging up",
    ThrottledBySilence = "a remote broker throttled by silence",
    RateLimited = "a bridge limited its rate",
    ParkedRefused = "a topic was parked after a refusal",
    ParkedHungUp = "a topic was parked after hang-ups",
    ParkedUnanswered = "a topic was parked after silence",
    RetryTaken = "a message that had been refused was taken",
    TopicPassed = "a bridge settled its other topics while one stayed blocked",
    DirectionPassed = "a bridge settled one direction while the other stayed blocked",
    SlowMessage = "a message took longer than the keep-alive to cross a slow link",
    PriorityPassed = "a message passed older ones of a lower lane",
    LiveFirst = "a live message passed its topic's backlog",
    TooOld = "a lane dropped a message that was too old",
    Superseded = "a lane replaced a message with a newer one",
    LanesChanged = "a reload changed a bridge's lanes",
    OrderCompared = "a retried message was in order at the next broker",
    ChangedInOutage = "a retained value that was changed during an outage held",
    RetainedCompared = "a retained value was the same on both sides of a bridge",
    Listed = "an operator listed a message",
    Replayed = "an operator replayed a dead letter",
    ReplayFoundFull = "a replay found its group or bridge full",
    Purged = "an operator purged a message",
    ClientDeleted = "an operator deleted a session",
    JobWaited = "a job waited for a retry",
    TailLoaded = "a queue's tail was loaded from the disk",
    Paused = "reading was paused",
    ShortWrite = "a socket took only part of the output",
    Reload = "the configuration was reloaded",
    CleanStop = "a broker stopped cleanly",
    Crash = "a broker was killed",
    PowerCut = "the power was cut",
    StartFailed = "a start failed for a disk fault",
    ClockJump = "the wall clock jumped across a restart",
}

/// How often each rare path was taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marks([u64; NAMES.len()]);

impl Default for Marks {
    fn default() -> Self {
        Self([0; NAMES.len()])
    }
}

impl Marks {
    pub(crate) fn hit(&mut self, mark: Mark) {
        self.count(mark, 1);
    }

    pub(crate) fn count(&mut self, mark: Mark, times: u64) {
        self.0[mark as usize] += times;
    }

    /// Adds the counts of another run.
    pub fn add(&mut self, more: &Self) {
        self.0.iter_mut().zip(more.0).for_each(|(count, more)| *count += more);
    }

    /// Each path in words, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.iter().copied().zip(self.0)
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|(path, count)| writeln!(out, "{count:>10}  {path}"))
    }
}
