//! The `hikyaku-std` binary.

fn main() -> std::process::ExitCode {
    hikyaku_host::engine::main::<hikyaku_std::Threads>("hikyaku-std")
}
