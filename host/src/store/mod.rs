//! The store's files.
