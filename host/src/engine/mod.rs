//! The broker with its slow jobs, ready for a runtime to drive.
