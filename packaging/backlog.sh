#!/bin/bash
# Tries a broker on a backlog that 32 bits cannot count. An edge queues 4.3 GiB while its hub is down, is killed, and
# must then deliver every byte in order. Needs mosquitto-clients, and 11 GB free in $TMPDIR.
#
#     backlog.sh [EMULATOR] BINARY
#
# The arguments are as for try.sh.
set -euo pipefail

# shellcheck source=packaging/brokers.sh
. "$(dirname "$0")/brokers.sh"
count=1100
head -c $((4 << 20)) /dev/urandom >noise
message() { echo "$1" | cat - noise; }

# At QoS 2 a link that drops repeats nothing, so the checksums must match. The hub keeps nothing on disk.
sed -i 's/ out 1 / out 2 /' edge.conf
sed -i 's/^persistence_location .*/persistence false/' hub.conf

start edge
for number in $(seq $count); do
    message "$number" | timeout 120 mosquitto_pub -p "$edge" -q 2 -t sensors/camera -s
done
kill -KILL $!
wait $! 2>/dev/null || true
"${broker[@]}" store inspect -c edge.conf

start hub
timeout 1800 mosquitto_sub -p $hub -q 1 -t "\$share/workers/+/sensors/#" -N -C $count | cksum >received &
worker=$!
eventually logged hub ' 1 .*/#$' 1
start edge
wait $worker
for number in $(seq $count); do message "$number"; done | cksum | diff - received
echo "All $(cut -d' ' -f2 received) bytes arrived."
