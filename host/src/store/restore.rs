//! What a store must forget when it goes back to an earlier state, as a restored backup does.

use hikyaku_core::store::Record;

/// Whether a record would mislead the broker about clients and edges, which have moved on since it was written.
pub(crate) fn is_void_after_restore(key: &[u8], value: &[u8]) -> bool {
    match Record::decode(key, value) {
        // The store is behind what edges know of it. Under a new identity, they send their retained messages again
        // and start QoS 2 afresh.
        Ok(Record::Identity(_)) => true,
        // The sender will have released this identifier, and its next message with it would be dropped.
        Ok(Record::Received { .. }) => true,
        _ => false,
    }
}
