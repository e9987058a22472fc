#!/bin/bash
# Tries an installed broker on the main job: 3,000 readings go to an edge, over a bridge to a hub,
# and there to three workers and a plain subscriber. Needs mosquitto-clients.
#
#     try.sh [EMULATOR] BINARY
#
# BINARY is a path, or a name on PATH. The brokers take $PORT (18830) and the next port.
set -eu

# shellcheck source=packaging/brokers.sh
. "$(dirname "$0")/brokers.sh"
has_every_reading() { sort -nu "$@" | cmp -s - readings; }

start hub
start edge
for worker in 1 2 3; do
    mosquitto_sub -p $hub -q 1 -t "\$share/workers/+/sensors/#" >worker$worker &
done
mosquitto_sub -p $hub -q 1 -t 'site7/#' >plain &
eventually logged hub ' 1 .*/#$' 4

seq 3000 >readings
mosquitto_pub -p "$edge" -q 1 -t sensors/door -l <readings
eventually has_every_reading plain
eventually has_every_reading worker?
wc -l plain worker? | head -4
