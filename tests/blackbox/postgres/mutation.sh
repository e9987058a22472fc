#!/bin/bash
# Shows that the failover test fails when a commit does not check who holds the store. It changes the source for the
# length of its run.
set -euo pipefail
cd "$(dirname "$0")/../../.."

source=host/src/postgres/writer.rs
original=$(mktemp)
cp "$source" "$original"
trap 'cat "$original" >"$source"; rm "$original"' EXIT

sed -i 's/if token != self.confirmed.token || .* {$/if false \&\& token != self.confirmed.token {/' "$source"
if cmp -s "$source" "$original"; then
    echo "The check was not found in $source." >&2
    exit 1
fi
output=$(FAILOVER_ROUNDS=12 cargo test -p hikyaku-blackbox --test postgres failover -- --ignored 2>&1 || true)
if ! grep -A2 'two hubs have both committed' <<<"$output"; then
    echo "$output"
    echo "The test did not catch the missing check." >&2
    exit 1
fi
echo "The test fails without the check, as it should."
