//! The one source of chance.

use std::ops::RangeInclusive;

/// A seeded generator, with the few kinds of throw that the simulator needs.
pub struct Dice(fastrand::Rng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn seed(&mut self) -> u64 {
        self.0.u64(..)
    }

    /// True once in `odds` throws, or never if `odds` is 0.
    pub fn one_in(&mut self, odds: u32) -> bool {
        odds > 0 && self.0.u32(..odds) == 0
    }

    pub fn within(&mut self, range: RangeInclusive<u64>) -> u64 {
        self.0.u64(range)
    }

    /// Drawn as 64 bits, so that a seed means the same on every machine.
    pub fn below(&mut self, end: usize) -> usize {
        self.0.u64(..end as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of the choices once in `odds` throws.
    pub fn maybe<T: Copy>(&mut self, odds: u32, choices: &[T]) -> Option<T> {
        self.one_in(odds).then(|| self.pick(choices))
    }

    pub fn shuffled<T, const N: usize>(&mut self, mut items: [T; N]) -> [T; N] {
        (1..N).for_each(|last| items.swap(last, self.below(last + 1)));
        items
    }
}
