#!/bin/sh
# Builds for 64-bit ARM, tries the binary under qemu-user, and packs it into the current folder.
# Arguments go to `cargo build`. docs/installing.md lists what it needs.
set -eu

here=$(realpath "$(dirname "$0")")
target=aarch64-unknown-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$here/../target}"
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

cargo build --manifest-path "$here/../Cargo.toml" --release --target $target -p hikyaku "$@"
binary=$(realpath "$CARGO_TARGET_DIR/$target/release/hikyaku")
"$here/try.sh" qemu-aarch64 "$binary"
"$here/deb.sh" "$binary" arm64 qemu-aarch64
