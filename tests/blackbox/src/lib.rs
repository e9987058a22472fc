//! Starts the real binaries and talks to them as users do.
