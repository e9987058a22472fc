"""A worker that saves jobs in a database, and loses none when either of them fails.

A job is a JSON object with an "id". docs/workers.md shows how to run it.
"""

import argparse
import json
import logging
import sqlite3
import struct
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from paho.mqtt.client import PUBACK, Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

GROUP = "$share/workers/jobs/#"
# How many jobs the broker may hand to this worker at once. Use 1 for slow jobs.
WINDOW = 10
UNSPECIFIED_ERROR = 0x80

log = logging.getLogger("worker")


def save(database: Path, job: MQTTMessage) -> None:
    """Do a job. It may come more than once, so doing it again must do no harm."""
    address = f"{database.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(address, uri=True)) as connection, connection:
        connection.execute(
            "INSERT INTO jobs (id, body) VALUES (?, ?) ON CONFLICT (id) DO NOTHING",
            (json.loads(job.payload)["id"], job.payload.decode()),
        )


def refuse(client: Client, job: MQTTMessage) -> None:
    """Send a PUBACK with an error code, for which Paho has no public method."""
    if job.qos == 1:
        packet = struct.pack("!BBHB", PUBACK, 3, job.mid, UNSPECIFIED_ERROR)
        client._packet_queue(PUBACK, packet, job.mid, 1)


def work(host: str, port: int, do: Callable[[MQTTMessage], None]) -> None:
    """Do jobs until the connection ends."""
    # Each connection gets a new client. If Paho reconnected by itself, the answer
    # to an old job could acknowledge a new one that has the same packet identifier.
    client = Client(
        CallbackAPIVersion.VERSION2,
        protocol=MQTTv5,
        manual_ack=True,
        reconnect_on_failure=False,
    )
    jobs: SimpleQueue[MQTTMessage | None] = SimpleQueue()

    def check_answer(what: str, reason: ReasonCode) -> None:
        log.info("%s: %s", what, reason)
        if reason.is_failure:
            jobs.put(None)

    client.on_connect = lambda _c, _u, _f, reason, _p: check_answer("Login", reason)
    client.on_subscribe = lambda _c, _u, _m, codes, _p: check_answer(GROUP, codes[0])
    client.on_disconnect = lambda *_: jobs.put(None)
    # The jobs are done on this thread, so that Paho's can ping during a slow one.
    client.on_message = lambda _c, _u, job: jobs.put(job)

    properties = Properties(PacketTypes.CONNECT)
    properties.ReceiveMaximum = WINDOW
    client.connect(host, port, properties=properties)
    # At QoS 2, Paho would tell the broker that it has a job before the job is done.
    client.subscribe(GROUP, qos=1)
    client.loop_start()
    try:
        while (job := jobs.get()) is not None:
            try:
                do(job)
            except Exception:
                log.exception("Refusing a job on %r", job.topic)
                refuse(client, job)
            else:
                client.ack(job.mid, job.qos)
    finally:
        client.disconnect()
        client.loop_stop()


def main(do: Callable[[Path, MQTTMessage], None] = save) -> None:
    """Work for ever, and connect again whenever the connection ends."""
    parser = argparse.ArgumentParser(description="Save jobs in an SQLite database.")
    parser.add_argument("database", type=Path)
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=1883)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    while True:
        try:
            work(arguments.host, arguments.port, partial(do, arguments.database))
            log.warning("The connection has ended")
        except OSError as error:
            log.warning("Cannot reach the broker: %s", error)
        time.sleep(1)


if __name__ == "__main__":
    main()
