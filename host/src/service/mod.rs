//! Running as a system service.
