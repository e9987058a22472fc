"""The worker of examples/worker, but it crashes where that one would refuse a job."""

import os
import sqlite3
from pathlib import Path

import worker
from paho.mqtt.client import MQTTMessage


def save_or_crash(database: Path, job: MQTTMessage) -> None:
    """End the process at once, with no word to the broker, if the job fails."""
    try:
        worker.save(database, job)
    except sqlite3.Error:
        print(f"Crashing at a job on {job.topic!r}", flush=True)
        os._exit(1)


if __name__ == "__main__":
    worker.main(save_or_crash)
