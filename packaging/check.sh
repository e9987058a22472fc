#!/bin/sh
# Installs the last commit from git, from the packaged crates and from the Debian package, outside the checkout,
# and tries each binary. Needs debhelper and mosquitto-clients. Set CARGO_TARGET_DIR to keep the builds.
set -eu

root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$work/target}"
cd "$work"

echo '== From git'
cargo install --quiet --locked --root from-git --git "file://$root" --rev "$(git -C "$root" rev-parse HEAD)" hikyaku
"$root/packaging/try.sh" "$work/from-git/bin/hikyaku"

echo '== From the packaged crates'
git clone --quiet "$root" clone
cargo package --quiet --no-verify --manifest-path clone/Cargo.toml \
    -p hikyaku-core -p hikyaku-host -p hikyaku -p hikyaku-std -p hikyaku-embassy
version=$(from-git/bin/hikyaku --version | cut -d' ' -f2)
for crate in "$CARGO_TARGET_DIR"/package/*-"$version".crate; do
    tar -xmf "$crate"
done
mkdir .cargo
cat >.cargo/config.toml <<END
[patch.crates-io]
hikyaku-core.path = "hikyaku-core-$version"
hikyaku-host.path = "hikyaku-host-$version"
END
cargo install --quiet --root from-crates --path "hikyaku-$version"
"$root/packaging/try.sh" "$work/from-crates/bin/hikyaku"
for crate in hikyaku-std hikyaku-embassy; do
    cargo check --quiet --manifest-path "$crate-$version/Cargo.toml" --all-features
done

echo '== From the Debian package'
package=$("$root/packaging/deb.sh" from-git/bin/hikyaku)
dpkg-deb --extract "$package" from-deb
test -f from-deb/lib/systemd/system/hikyaku.service || test -f from-deb/usr/lib/systemd/system/hikyaku.service
"$root/packaging/try.sh" "$work/from-deb/usr/bin/hikyaku"
