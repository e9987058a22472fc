//! TLS and WebSocket, as layers that own no socket.
