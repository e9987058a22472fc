# docs/installing.md says how to build and run this image.

# This stage cross-compiles, so an image for ARM is built without emulation.
FROM --platform=$BUILDPLATFORM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/zig \
    && /opt/zig/bin/pip install cargo-zigbuild==0.24.1 ziglang==0.17.1
ENV PATH=/opt/zig/bin:$PATH
WORKDIR /source
COPY . .
ARG TARGETARCH
RUN packaging/static.sh "$(echo "$TARGETARCH" | sed 's/^arm$/armv7/')" \
    && mv hikyaku-* /hikyaku \
    && mkdir /empty

FROM scratch
COPY --from=build /hikyaku /usr/bin/hikyaku
# For `bridge_tls_use_os_certs`.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY packaging/container.conf /etc/hikyaku/hikyaku.conf
# A new volume takes its owner from this folder. Mosquitto's image has the same user id.
COPY --from=build --chown=1883:1883 /empty /var/lib/hikyaku
USER 1883:1883
# The store is in the volume whichever configuration file is mounted, unless that names another place.
ENV PATH=/usr/bin STATE_DIRECTORY=/var/lib/hikyaku
VOLUME /var/lib/hikyaku
EXPOSE 1883
# Recovering a large store from an SD card takes a while. The check does not read the configuration: after a typo there
# the broker goes on serving, and a restart would stop it.
HEALTHCHECK --start-period=10m --timeout=10s CMD ["hikyaku", "health", "--dir", "/var/lib/hikyaku"]
ENTRYPOINT ["hikyaku"]
CMD ["-c", "/etc/hikyaku/hikyaku.conf"]
