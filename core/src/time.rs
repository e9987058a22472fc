use core::ops::Add;
use core::time::Duration;

/// A moment on the driver's monotonic clock, in milliseconds.
///
/// The origin is the driver's choice, but instants are stored: a driver with a store resumes the
/// clock from the last [`Batch::time`](crate::store::Batch::time), plus the downtime if it knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

impl Instant {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// The instant `millis` after the origin.
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    /// Milliseconds since the origin.
    pub const fn as_millis(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if that is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub(crate) fn plus_secs(self, seconds: impl Into<u64>) -> Self {
        Self(self.0.saturating_add(seconds.into().saturating_mul(1000)))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.plus_secs(span.as_secs()).0.saturating_add(span.subsec_millis().into()))
    }
}
