//! The `hikyaku` binary.

fn main() -> std::process::ExitCode {
    hikyaku_host::engine::main::<hikyaku::Poller>("hikyaku")
}
