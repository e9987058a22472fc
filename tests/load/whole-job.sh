#!/bin/bash
# Measures the whole job: sensors, an edge, a bridge, a hub and a group of workers. Both brokers have `persistence true`,
# and their default settings otherwise. It runs at full speed, and then at half of that speed for the latency.
# With a RATE, in messages a second, it measures only the latency at that rate.
#
#     whole-job.sh BROKER [SECONDS [RATE]]
#
# BROKER is any program that reads a mosquitto.conf. The brokers take $PORT (18840) and the next port, and their stores
# are under $TMPDIR, which should be on a disk. Needs jq.
set -euo pipefail

broker=$(realpath "$(command -v "$1")")
seconds=${2:-60}
edge=${PORT:-18840}
hub=$((edge + 1))
cd "$(dirname "$0")"
cargo build --quiet --release -p hikyaku-load

# Prints the load generator's report. Its arguments are passed on to that.
measure() (
    work=$(mktemp -d)
    trap 'jobs -pr | xargs -r kill; wait; rm -rf "$work"' EXIT
    pids=()
    for name in hub edge; do
        mkdir "$work/$name"
        printf '%s\n' "listener ${!name} 127.0.0.1" 'allow_anonymous true' "user $(id -un)" \
            'persistence true' "persistence_location $work/$name/" >"$work/$name.conf"
        if [ $name = edge ]; then
            printf '%s\n' 'connection hub' "address 127.0.0.1:$hub" 'topic site/# out 1' >>"$work/edge.conf"
        fi
        "$broker" -c "$work/$name.conf" 2>"$work/$name.log" &
        pids=(--pid $! "${pids[@]}")
        sleep 1
    done
    cargo run --quiet --release -p hikyaku-load -- \
        "${pids[@]}" --port "$edge" --subscriber-port "$hub" --seconds "$seconds" "$@" whole-job |
        jq -c 'if .missing > 0 then error("\(.missing) messages are missing")
            elif .repeated > 0 then error("\(.repeated) messages are repeated") else . end'
)

rate=${3:-}
if [ -z "$rate" ]; then
    full=$(measure)
    jq -r '"\(.per_second) messages a second",
        "CPU for each: \(.cpu_us[0]) µs at the edge, \(.cpu_us[1]) µs at the hub"' <<<"$full"
    rate=$(jq '.per_second / 2 | floor' <<<"$full")
fi
paced=$(measure --rate "$rate")
jq -r '"At \(.per_second) a second: median \(.p50_us) µs, 99th percentile \(.p99_us) µs"' <<<"$paced"
