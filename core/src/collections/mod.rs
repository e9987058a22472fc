//! Containers that suit both a small heap and a small flash.

mod few;
mod hash;
mod prefetch;
mod ranking;
mod slab;
mod small_map;

pub(crate) use self::few::{FewKeys, FewMap};
pub(crate) use self::hash::TextHasher;
pub(crate) use self::prefetch::prefetch_after;
pub(crate) use self::ranking::{Largest, Ranking};
pub(crate) use self::slab::{Key, RawKey, Slab, key, table};
pub(crate) use self::small_map::SmallMap;
