//! The `hikyaku` binary.

/// The allocator that a static binary would otherwise get is slower than glibc's where messages are queued.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hikyaku_host::program::main::<hikyaku::Poller>("hikyaku")
}
