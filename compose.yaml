# The README's walk-through: an edge that bridges to a hub, and three workers that share its readings.
# The brokers ask for no password, so their ports are published to this machine alone.
name: hikyaku

services:
  hub:
    build: .
    restart: always
    configs: [{ source: hub, target: /etc/hikyaku/hikyaku.conf }]
    volumes: [hub:/var/lib/hikyaku]
    ports: ["127.0.0.1:1884:1883"]

  edge:
    build: .
    restart: always
    configs: [{ source: edge, target: /etc/hikyaku/hikyaku.conf }]
    volumes: [edge:/var/lib/hikyaku]
    ports: ["127.0.0.1:1883:1883"]

  worker:
    image: docker.io/library/eclipse-mosquitto:2
    command: [mosquitto_sub, -h, hub, -q, "1", -t, "$$share/workers/+/sensors/#"]
    scale: 3
    restart: always
    depends_on:
      hub: { condition: service_healthy }

configs:
  hub:
    content: |
      listener 1883
      allow_anonymous true
      share_group workers +/sensors/#

  edge:
    content: |
      listener 1883
      allow_anonymous true

      connection hub
      address hub:1883
      remote_clientid site7
      topic sensors/# out 1 "" site7/

volumes:
  hub:
  edge:
