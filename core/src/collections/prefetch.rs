//! A hint to the processor's cache.

const CACHE_LINE_LEN: usize = 64;

/// Starts to fetch the memory that the next small item will take in a buffer whose contents now end at `end`.
///
/// A message for hundreds of receivers is appended to more buffers than the processor can follow by itself, and each
/// append would wait for memory. The address is never read, so it may lie outside the buffer.
#[inline]
pub(crate) fn prefetch_after<T>(end: *const T) {
    for line in 1..=2 {
        branches::prefetch_read_data::<_, 1>(end.wrapping_byte_add(line * CACHE_LINE_LEN));
    }
}
