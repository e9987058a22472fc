"""Read `question` over a WebSocket with Paho, and publish its payload to `answer`.

Usage: paho_echo.py PORT PROTOCOL_LEVEL [CA_FILE]
"""

import sys
from typing import Any

from paho.mqtt import publish, subscribe


def echo(port: int, level: int, ca_file: str | None) -> None:
    """Make one connection to read and another to write."""

    def options() -> dict[str, Any]:
        return {
            "hostname": "127.0.0.1",
            "port": port,
            "transport": "websockets",
            "protocol": level,
            "client_id": "paho",
            "qos": 1,
            "tls": {"ca_certs": ca_file} if ca_file else None,
        }

    # Paho insists on None for MQTT 5, which has no Clean Session flag.
    clean_session: Any = None if level == 5 else True
    question: Any = subscribe.simple(
        "question", clean_session=clean_session, **options()
    )
    publish.single("answer", question.payload, **options())


if __name__ == "__main__":
    echo(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] if sys.argv[3:] else None)
