//! Values behind keys that carry a generation.

use alloc::vec::Vec;
use core::marker::PhantomData;
use core::num::{NonZeroU16, NonZeroU32};
use core::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RawKey {
    pub index: u32,
    pub generation: NonZeroU32,
}

pub(crate) trait Key: Copy {
    fn wrap(raw: RawKey) -> Self;
    fn raw(self) -> RawKey;
}

/// A plain serial number.
impl Key for NonZeroU16 {
    fn wrap(raw: RawKey) -> Self {
        Self::new(raw.index as u16).unwrap_or(Self::MIN)
    }

    fn raw(self) -> RawKey {
        RawKey { index: self.get().into(), generation: NonZeroU32::MIN }
    }
}

macro_rules! key {
    ($(#[$doc:meta])* $visibility:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name($crate::collections::RawKey);

        impl $crate::collections::Key for $name {
            fn wrap(raw: $crate::collections::RawKey) -> Self {
                Self(raw)
            }

            fn raw(self) -> $crate::collections::RawKey {
                self.0
            }
        }
    };
}
pub(crate) use key;

/// Lets a type that keeps a slab in its field `table` be read and indexed like one. Only the type itself can insert
/// and remove.
macro_rules! table {
    ($name:ident, $key:ty, $value:ty) => {
        impl core::ops::Deref for $name {
            type Target = $crate::collections::Slab<$key, $value>;

            fn deref(&self) -> &Self::Target {
                &self.table
            }
        }

        impl core::ops::Index<$key> for $name {
            type Output = $value;

            fn index(&self, key: $key) -> &$value {
                &self.table[key]
            }
        }

        impl core::ops::IndexMut<$key> for $name {
            fn index_mut(&mut self, key: $key) -> &mut $value {
                &mut self.table[key]
            }
        }
    };
}
pub(crate) use table;

struct Slot<T> {
    generation: NonZeroU32,
    value: Option<T>,
}

pub(crate) struct Slab<K, T> {
    slots: Vec<Slot<T>>,
    vacant: Vec<u32>,
    key: PhantomData<K>,
}

impl<K, T> Default for Slab<K, T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), key: PhantomData }
    }
}

impl<K: Key, T> Slab<K, T> {
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// Adds a value that is made with its own key.
    pub fn insert(&mut self, value: impl FnOnce(K) -> T) -> K {
        let index = self.vacant.pop().unwrap_or_else(|| {
            if self.slots.len() == self.slots.capacity() {
                // Doubling would leave too much unused on a small heap.
                self.slots.reserve_exact(self.slots.len() / 4 + 1);
            }
            self.slots.push(Slot { generation: NonZeroU32::MIN, value: None });
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        let key = K::wrap(RawKey { index, generation: slot.generation });
        slot.value = Some(value(key));
        key
    }

    pub fn remove(&mut self, key: K) -> Option<T> {
        self.get(key)?;
        let slot = &mut self.slots[key.raw().index as usize];
        slot.generation = slot.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        self.vacant.push(key.raw().index);
        slot.value.take()
    }

    pub fn get(&self, key: K) -> Option<&T> {
        let RawKey { index, generation } = key.raw();
        self.slots.get(index as usize).filter(|slot| slot.generation == generation)?.value.as_ref()
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        let RawKey { index, generation } = key.raw();
        self.slots.get_mut(index as usize).filter(|slot| slot.generation == generation)?.value.as_mut()
    }

    pub fn contains(&self, key: K) -> bool {
        self.get(key).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> + Clone {
        self.iter_from(0)
    }

    /// The values whose keys have this index or a higher one.
    pub fn iter_from(&self, first: u32) -> impl Iterator<Item = (K, &T)> + Clone {
        self.slots.iter().skip(first as usize).zip(first..).filter_map(|(slot, index)| {
            Some((K::wrap(RawKey { index, generation: slot.generation }), slot.value.as_ref()?))
        })
    }

    /// The keys as they are now, for a loop that changes the slab.
    pub fn keys(&self) -> Vec<K> {
        self.iter().map(|(key, _)| key).collect()
    }
}

impl<K: Key, T> Index<K> for Slab<K, T> {
    type Output = T;

    #[track_caller]
    fn index(&self, key: K) -> &T {
        self.get(key).expect("stale key")
    }
}

impl<K: Key, T> IndexMut<K> for Slab<K, T> {
    #[track_caller]
    fn index_mut(&mut self, key: K) -> &mut T {
        self.get_mut(key).expect("stale key")
    }
}
