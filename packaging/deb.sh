#!/bin/sh
# Packs a built binary for Debian, into the current folder. Needs debhelper.
#
#     deb.sh BINARY [ARCHITECTURE [EMULATOR...]]
set -eu

binary=$(realpath "$1")
architecture=${2:-$(dpkg --print-architecture)}
shift $(($# < 2 ? $# : 2))
set -- "$@" "$binary"
root=$(realpath "$(dirname "$0")/..")
out=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir -p "$work/source/man" "$work/source/bash"
cd "$work/source"
cp "$binary" hikyaku
cp -r "$root/packaging/debian" "$root/packaging/hikyaku.conf" .
while read -r document; do
    cp -r "$root/$document" .
done <debian/hikyaku.docs
"$@" manual man
"$@" completions bash >bash/hikyaku
"$@" completions zsh >_hikyaku
"$@" completions fish >hikyaku.fish
version=$("$@" --version | cut -d' ' -f2)
cat >debian/changelog <<END
hikyaku ($version) unstable; urgency=medium

  * Version $version.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(git -C "$root" log -1 --format=%cD)
END

DEB_BUILD_OPTIONS=noautodbgsym dpkg-buildpackage --build=binary --no-sign --no-check-builddeps --host-arch "$architecture" >&2
mv "../hikyaku_${version}_$architecture.deb" "$out"
echo "$out/hikyaku_${version}_$architecture.deb"
