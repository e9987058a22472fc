//! Reading `mosquitto.conf`.
