//! Keys in the order of a number, such as a time or a hash.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::num::NonZeroU32;
use core::ops::Bound::{self, Excluded, Included, Unbounded};

use super::{Key, RawKey};

/// Rankings of every kind of key share one copy of the tree's code, which counts in firmware.
pub(crate) struct Ranking<K>(BTreeSet<(u64, RawKey)>, PhantomData<K>);

impl<K> Default for Ranking<K> {
    fn default() -> Self {
        Self(BTreeSet::new(), PhantomData)
    }
}

impl<K: Key> Ranking<K> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether it is new.
    pub fn insert(&mut self, rank: u64, key: K) -> bool {
        self.0.insert((rank, key.raw()))
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, rank: u64, key: K) -> bool {
        self.0.remove(&(rank, key.raw()))
    }

    pub fn first(&self) -> Option<(u64, K)> {
        self.0.first().map(|&(rank, key)| (rank, K::wrap(key)))
    }

    /// The first with this rank or a higher one.
    pub fn first_from(&self, rank: u64) -> Option<(u64, K)> {
        self.next(Included((rank, RawKey { index: 0, generation: NonZeroU32::MIN })))
    }

    pub fn after(&self, rank: u64, key: K) -> Option<(u64, K)> {
        self.next(Excluded((rank, key.raw())))
    }

    fn next(&self, start: Bound<(u64, RawKey)>) -> Option<(u64, K)> {
        self.0.range((start, Unbounded)).next().map(|&(rank, key)| (rank, K::wrap(key)))
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.0.iter().map(|&(_, key)| K::wrap(key))
    }
}

/// Keeps the keys with the largest weights among those that it is offered. Of equal weights, the first is kept.
pub(crate) struct Largest {
    most: usize,
    keys: Vec<(u64, RawKey)>,
}

impl Largest {
    pub fn new(most: usize) -> Self {
        Self { most, keys: Vec::new() }
    }

    pub fn offer(&mut self, weight: u64, key: RawKey) {
        let at = self.keys.partition_point(|(kept, _)| *kept >= weight);
        if at < self.most {
            self.keys.truncate(self.most - 1);
            self.keys.insert(at, (weight, key));
        }
    }

    pub fn keys<K: Key>(&self) -> impl Iterator<Item = K> {
        self.keys.iter().map(|(_, key)| K::wrap(*key))
    }
}
