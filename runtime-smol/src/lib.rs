//! Hikyaku on smol.
