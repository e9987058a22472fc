//! Counts what the subscribers get, so that a repeat cannot hide a loss.

use std::time::Duration;

use fixedbitset::FixedBitSet;
use hdrhistogram::Histogram;

use crate::Result;

pub struct Tally {
    /// For each publisher, the deliveries that have come.
    seen: Vec<FixedBitSet>,
    repeated: u64,
    latency_nanos: Histogram<u64>,
    last_delivery: Duration,
}

impl Tally {
    pub fn new(publishers: usize) -> Result<Self> {
        let seen = vec![FixedBitSet::new(); publishers];
        Ok(Self { seen, repeated: 0, latency_nanos: Histogram::new(3)?, last_delivery: Duration::ZERO })
    }

    /// Counts a publisher's delivery with this number. Returns false if it had come before.
    pub fn count(&mut self, publisher: usize, number: usize, sent: Duration, now: Duration) -> Result<bool> {
        let seen = &mut self.seen[publisher];
        seen.grow((number + 1).next_power_of_two());
        if seen.put(number) {
            self.repeated += 1;
            return Ok(false);
        }
        self.latency_nanos.record(now.saturating_sub(sent).as_nanos().try_into()?)?;
        self.last_delivery = now;
        Ok(true)
    }

    pub fn delivered(&self) -> u64 {
        self.latency_nanos.len()
    }

    pub fn last_delivery(&self) -> Duration {
        self.last_delivery
    }

    /// A line of JSON. `cpu` is the time that each broker has used.
    pub fn report(&self, expected: u64, cpu: &[Duration]) -> Result<String> {
        if self.delivered() == 0 {
            return Err("no message arrived".into());
        } else if cpu.contains(&Duration::ZERO) {
            return Err("a process that --pid names did no work".into());
        }
        let percentile = |quantile| self.latency_nanos.value_at_quantile(quantile) as f64 / 1e3;
        let rate = |time: Duration| self.delivered() as f64 / time.as_secs_f64();
        Ok(format!(
            r#"{{"per_cpu_second":{:.0},"per_second":{:.0},"cpu_us":{:.2?},"p50_us":{:.1},"p99_us":{:.1},"missing":{},"repeated":{}}}"#,
            rate(cpu[0]),
            rate(self.last_delivery),
            Vec::from_iter(cpu.iter().map(|time| 1e6 / rate(*time))),
            percentile(0.5),
            percentile(0.99),
            expected - self.delivered(),
            self.repeated,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_repeat_does_not_make_up_for_a_loss() {
        let mut tally = Tally::new(2).unwrap();
        let are_new = [(0, 0), (0, 0), (1, 0)].map(|(publisher, number)| {
            tally.count(publisher, number, SECOND - Duration::from_micros(1), SECOND).unwrap()
        });
        assert_eq!(are_new, [true, false, true]);
        assert_eq!(
            tally.report(3, &[SECOND / 2]).unwrap(),
            r#"{"per_cpu_second":4,"per_second":2,"cpu_us":[250000.00],"p50_us":1.0,"p99_us":1.0,"missing":1,"repeated":1}"#
        );
    }

    #[test]
    fn a_run_without_deliveries_has_no_figures() {
        assert!(Tally::new(1).unwrap().report(3, &[SECOND]).is_err());
    }
}
