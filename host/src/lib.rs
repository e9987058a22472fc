//! What both of Hikyaku's runtimes need from an operating system, so that both stay thin.
