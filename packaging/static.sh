#!/bin/sh
# Builds static binaries into the current folder, as hikyaku-amd64 and so on. Needs rustup and cargo-zigbuild.
#
#     static.sh [amd64] [arm64] [armv7]
set -eu

root=$(realpath "$(dirname "$0")/..")
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target}"
export CARGO_PROFILE_RELEASE_STRIP=true

[ $# -gt 0 ] || set -- amd64 arm64 armv7
for machine; do
    case $machine in
    amd64) target=x86_64-unknown-linux-musl ;;
    arm64) target=aarch64-unknown-linux-musl ;;
    armv7) target=armv7-unknown-linux-musleabihf ;;
    *)
        echo "expected amd64, arm64 or armv7, not $machine" >&2
        exit 1
        ;;
    esac
    # With this variable, Cargo builds the standard library itself.
    [ -n "${CARGO_UNSTABLE_BUILD_STD-}" ] || rustup target add $target
    cargo zigbuild --manifest-path "$root/Cargo.toml" --release --locked --target $target -p hikyaku
    install "$CARGO_TARGET_DIR/$target/release/hikyaku" "hikyaku-$machine"
done
