#!/bin/sh
# Installs the last commit in each way that docs/installing.md offers, outside the checkout, and tries each binary.
# Needs debhelper and mosquitto-clients. Set CARGO_TARGET_DIR to keep the builds.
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
cargo package --quiet --no-verify --manifest-path clone/Cargo.toml -p hikyaku-core -p hikyaku-host -p hikyaku -p hikyaku-std
version=$(from-git/bin/hikyaku --version | cut -d' ' -f2)
for crate in hikyaku-core hikyaku-host hikyaku; do
    tar -xmf "$CARGO_TARGET_DIR/package/$crate-$version.crate"
done
cargo install --quiet --root from-crates --path "hikyaku-$version" \
    --config "patch.crates-io.hikyaku-core.path='$work/hikyaku-core-$version'" \
    --config "patch.crates-io.hikyaku-host.path='$work/hikyaku-host-$version'"
"$root/packaging/try.sh" "$work/from-crates/bin/hikyaku"

echo '== From the Debian package'
package=$("$root/packaging/deb.sh" from-git/bin/hikyaku)
dpkg-deb --extract "$package" from-deb
test -f from-deb/lib/systemd/system/hikyaku.service || test -f from-deb/usr/lib/systemd/system/hikyaku.service
"$root/packaging/try.sh" "$work/from-deb/usr/bin/hikyaku"
