# shellcheck shell=bash
# What try.sh and backlog.sh share: a temporary folder, and an edge and a hub that end with the script.
# The script's arguments are the broker's command. The brokers take $PORT (18830) and the next port.

: "${1:?usage: $0 [EMULATOR] BINARY}"
# The brokers run in another folder, so a relative path is made absolute.
broker=()
for word; do
    [ ! -f "$word" ] || word=$(realpath --no-symlinks "$word")
    broker+=("$word")
done
edge=${PORT:-18830}
hub=$((edge + 1))
work=$(mktemp -d)
cd "$work" || exit
finish() {
    jobs -pr | xargs -r kill
    wait
    rm -rf "$work"
}
trap finish EXIT

eventually() {
    for _ in $(seq 600); do
        "$@" && return
        sleep 0.2
    done
    tail ./*.log >&2
    echo "gave up waiting for: $*" >&2
    exit 1
}
logged() { [ "$(grep -c -- "$2" "$1.log")" -ge "$3" ]; }

# Starts `edge` or `hub`, and waits until it is ready.
start() {
    : >"$1.log"
    "${broker[@]}" -c "$1.conf" -p "${!1}" 2>"$1.log" &
    eventually logged "$1" ' running$' 1
}

for name in hub edge; do
    printf 'user root\npersistence_location %s\nlog_type information\nlog_type error\nlog_type subscribe\n' $name >$name.conf
done
echo 'share_group workers +/sensors/#' >>hub.conf
cat >>edge.conf <<END
connection hub
address 127.0.0.1:$hub
remote_clientid site7
topic sensors/# out 1 "" site7/
END
