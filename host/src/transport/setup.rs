//! From settings to transports.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use data_encoding::HEXLOWER;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use rustls::{
    ClientConfig, ClientConnection, ConfigBuilder, ConfigSide, KeyLog, NoKeyLog, ServerConfig,
    ServerConnection, WantsVerifier, WantsVersions,
};

use super::error::Source;
use super::revocation::Revocations;
use super::trust::Authorities;
use super::verifier::{ClientCheck, ServerCheck};
use super::{Error, SetupError, Tls, Transport, WebSocket, pem};
use crate::config::{BridgeTls, Identity, Listener, ListenerTls, Protocol, TlsVersion};

/// Makes the transports of one listener. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Acceptor {
    tls: Option<(Arc<ServerConfig>, Option<Identity>)>,
    websocket_origins: Option<Arc<[String]>>,
}

impl Acceptor {
    /// Reads the listener's certificates, so a reload makes a new acceptor. TLS secrets are appended to `keylog`.
    pub fn new(listener: &Listener, keylog: Option<&Path>) -> Result<Self, SetupError> {
        let tls = match &listener.tls {
            Some(tls) => Some((Arc::new(server_config(tls, keylog)?), tls.identity)),
            None => None,
        };
        let is_websocket = listener.protocol == Protocol::Websockets;
        Ok(Self {
            tls,
            websocket_origins: is_websocket.then(|| listener.websockets_origins.as_slice().into()),
        })
    }

    /// The layers for a new connection, or `None` if the listener has none.
    pub fn accept(&self) -> Option<Transport> {
        let tls = self.tls.as_ref().map(|(config, identity)| {
            let connection = ServerConnection::new(Arc::clone(config));
            Tls::new(connection.expect("only a bad max_fragment_size fails"), *identity)
        });
        let websocket = self.websocket_origins.clone().map(WebSocket::new);
        (tls.is_some() || websocket.is_some()).then(|| Transport::new(tls, websocket))
    }
}

/// Makes the transports of one bridge. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Connector(Arc<ClientConfig>);

impl Connector {
    /// Reads the bridge's certificates, so a reload makes a new connector. TLS secrets are appended to `keylog`.
    pub fn new(tls: &BridgeTls, keylog: Option<&Path>) -> Result<Self, SetupError> {
        let provider = provider();
        let mut authorities =
            authorities(source("bridge_cafile", &tls.cafile), source("bridge_capath", &tls.capath))?;
        if tls.use_os_certs {
            for certificate in rustls_native_certs::load_native_certs().certs {
                // One ancient root must not spoil the rest.
                let _ = authorities.add(certificate);
            }
        }
        if authorities.is_empty() {
            return Err(SetupError(
                "the bridge has no CA to trust. Set bridge_cafile, run `openssl rehash` on bridge_capath, \
                 or install the system's CA certificates"
                    .into(),
            ));
        }
        let own = match (source("bridge_certfile", &tls.certfile), source("bridge_keyfile", &tls.keyfile)) {
            (Some(certfile), Some(keyfile)) => {
                Some(own_certificate(certfile, keyfile, &authorities, &provider)?)
            }
            (None, None) => None,
            _ => return Err(SetupError("bridge_certfile and bridge_keyfile must be given together".into())),
        };
        let algorithms = provider.signature_verification_algorithms;
        let check = ServerCheck { authorities, checks_name: !tls.insecure, algorithms };
        let builder = from_version(ClientConfig::builder_with_provider(provider), tls.min_version);
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(check));
        let mut config = match own {
            Some(own) => builder.with_client_cert_resolver(own),
            None => builder.with_no_client_auth(),
        };
        if let Some(name) = &tls.alpn {
            if !(1..=255).contains(&name.len()) {
                return Err(SetupError("bridge_alpn must have 1 to 255 bytes".into()));
            }
            config.alpn_protocols = vec![name.clone().into_bytes()];
        }
        // A resumed session would skip the check of the certificate.
        config.resumption = Resumption::disabled();
        config.key_log = key_log(keylog)?;
        Ok(Self(Arc::new(config)))
    }

    /// The layer for a connection to `host`, a name or an IP address. Its output already holds the first message.
    pub fn connect(&self, host: &str) -> Result<Transport, Error> {
        let name = ServerName::try_from(host.to_owned());
        let name = name.map_err(|_| Error::tls(format!("{host:?} cannot be the name in a certificate")))?;
        Ok(Transport::new(Some(Tls::new(ClientConnection::new(Arc::clone(&self.0), name)?, None)), None))
    }
}

fn server_config(tls: &ListenerTls, keylog: Option<&Path>) -> Result<ServerConfig, SetupError> {
    let provider = provider();
    let authorities = authorities(source("cafile", &tls.cafile), source("capath", &tls.capath))?;
    let certfile = Source { option: "certfile", path: &tls.certfile };
    let own =
        own_certificate(certfile, Source { option: "keyfile", path: &tls.keyfile }, &authorities, &provider)?;
    let revocations =
        source("crlfile", &tls.crlfile).map(|file| Revocations::load(file, &authorities)).transpose()?;

    let builder = from_version(ServerConfig::builder_with_provider(Arc::clone(&provider)), tls.min_version);
    let mut config = if tls.require_certificate || tls.identity.is_some() {
        let check =
            ClientCheck::new(authorities, revocations, !tls.disable_client_cert_date_checks, &provider)?;
        let mut config = builder.with_client_cert_verifier(Arc::new(check)).with_cert_resolver(own);
        // A resumed session would outlive its certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config
    } else {
        builder.with_no_client_auth().with_cert_resolver(own)
    };
    config.key_log = key_log(keylog)?;
    Ok(config)
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is small and easy to cross-compile"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn source<'a>(option: &'static str, path: &'a Option<PathBuf>) -> Option<Source<'a>> {
    path.as_deref().map(|path| Source { option, path })
}

fn authorities(file: Option<Source<'_>>, folder: Option<Source<'_>>) -> Result<Authorities, SetupError> {
    let mut authorities = Authorities::new();
    if let Some(file) = file {
        authorities.add_all(file, pem::certificates(file)?)?;
    }
    if let Some(folder) = folder {
        authorities.add_all(folder, pem::hashed_certificates(folder)?)?;
    }
    Ok(authorities)
}

fn own_certificate(
    certfile: Source<'_>,
    keyfile: Source<'_>,
    authorities: &Authorities,
    provider: &CryptoProvider,
) -> Result<Arc<SingleCertAndKey>, SetupError> {
    let mut own = pem::certified_key(certfile, keyfile, provider)?;
    authorities.complete(&mut own.cert);
    Ok(Arc::new(own.into()))
}

fn from_version<S: ConfigSide>(
    builder: ConfigBuilder<S, WantsVersions>,
    lowest: TlsVersion,
) -> ConfigBuilder<S, WantsVerifier> {
    let versions: &[_] = match lowest {
        TlsVersion::V12 => &[&rustls::version::TLS13, &rustls::version::TLS12],
        TlsVersion::V13 => &[&rustls::version::TLS13],
    };
    builder.with_protocol_versions(versions).expect("ring has cipher suites for both versions")
}

fn key_log(path: Option<&Path>) -> Result<Arc<dyn KeyLog>, SetupError> {
    let Some(path) = path else { return Ok(Arc::new(NoKeyLog)) };
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.append(true).create(true).open(path);
    Ok(Arc::new(KeyLogFile(file.map_err(|error| Source { option: "--tls-keylog", path }.error(error))?)))
}

/// The NSS key log format. rustls's own writer takes its path only from the environment.
#[derive(Debug)]
struct KeyLogFile(File);

impl KeyLog for KeyLogFile {
    fn log(&self, label: &str, client_random: &[u8], secret: &[u8]) {
        let line = format!("{label} {} {}\n", HEXLOWER.encode(client_random), HEXLOWER.encode(secret));
        // A debugging aid must not end the connection.
        let _ = (&self.0).write_all(line.as_bytes());
    }
}
