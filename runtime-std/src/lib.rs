//! Hikyaku on blocking threads.
