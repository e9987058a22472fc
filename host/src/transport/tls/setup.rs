//! From TLS settings to rustls configurations.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use data_encoding::HEXLOWER;
use rustls::client::{ClientSessionMemoryCache, Resumption};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{
    ClientConfig, ClientConnection, ConfigBuilder, ConfigSide, KeyLog, NoKeyLog, ServerConfig, WantsVerifier,
    WantsVersions,
};

use super::error::ConfiguredPath;
use super::resumption::{ListenerSessions, ResumptionCheck};
use super::revocation::Revocations;
use super::trust::TrustStore;
use super::verifier::{ClientVerifier, ServerVerifier};
use super::{Tls, identity, pem};
use crate::config::{BridgeTls, Identity, ListenerTls, TlsVersion};
use crate::{Error, transport};

/// The TLS of one listener.
#[derive(Clone, Debug)]
pub(crate) struct ServerTls {
    config: Arc<ServerConfig>,
    /// `None` if clients need no certificate.
    clients: Option<Arc<ClientVerifier>>,
    identity_field: Option<Identity>,
}

impl ServerTls {
    pub fn new(tls: &ListenerTls, keylog: Option<&Path>) -> Result<Self, Error> {
        let provider = provider();
        let trust_store = trust_store(source("cafile", &tls.cafile), source("capath", &tls.capath))?;
        let certfile = ConfiguredPath { option: "certfile", path: &tls.certfile };
        let keyfile = ConfiguredPath { option: "keyfile", path: &tls.keyfile };
        let own = own_certificate(certfile, keyfile, &trust_store)?;
        let revocations =
            source("crlfile", &tls.crlfile).map(|file| Revocations::load(file, &trust_store)).transpose()?;

        let needs_certificate = tls.require_certificate || tls.identity.is_some();
        if needs_certificate && trust_store.is_empty() {
            return Err(Error::Tls(
                "client certificates need a cafile, or a capath that `openssl rehash` has indexed".into(),
            ));
        }
        let checks_dates = !tls.disable_client_cert_date_checks;
        let algorithms = provider.signature_verification_algorithms;
        let clients = needs_certificate
            .then(|| Arc::new(ClientVerifier { trust_store, revocations, checks_dates, algorithms }));

        let builder = from_version(ServerConfig::builder_with_provider(provider), tls.min_version);
        let mut config = match clients.clone() {
            Some(clients) => builder.with_client_cert_verifier(clients).with_cert_resolver(own),
            None => builder.with_no_client_auth().with_cert_resolver(own),
        };
        config.session_storage = Arc::new(ListenerSessions::new(needs_certificate));
        // An MQTT client has one connection at a time.
        config.send_tls13_tickets = 1;
        config.key_log = key_log(keylog)?;
        Ok(Self { config: Arc::new(config), clients, identity_field: tls.identity })
    }

    pub fn accept(&self) -> Tls {
        Tls::server(
            Arc::clone(&self.config),
            self.identity_field,
            self.clients.clone().map(ResumptionCheck::OfClient),
        )
    }

    /// Whether a client's certificate still passes after a reload. Dates are not checked, so that a reload by
    /// logrotate cannot disconnect a fleet because a revocation list is a day late.
    pub fn recheck(&self, theirs: &Tls) -> Result<(), transport::Error> {
        let chain = theirs.certificates().split_first();
        if let Some(clients) = &self.clients {
            let (leaf, intermediates) = chain.ok_or(rustls::Error::NoCertificatesPresented)?;
            clients.verify(leaf, intermediates, None)?;
        }
        let name = chain.zip(self.identity_field).map(|((leaf, _), field)| identity::username(leaf, field));
        if name.as_ref().map(Option::as_deref) != theirs.identity().map(Some) {
            return Err(transport::Error::tls("its certificate no longer gives the same user name"));
        }
        Ok(())
    }
}

/// The TLS of one bridge.
#[derive(Clone, Debug)]
pub(crate) struct ClientTls {
    config: Arc<ClientConfig>,
    verifier: Arc<ServerVerifier>,
    sessions: Arc<ClientSessionMemoryCache>,
}

impl ClientTls {
    pub fn new(tls: &BridgeTls, keylog: Option<&Path>) -> Result<Self, Error> {
        let provider = provider();
        let mut trust_store =
            trust_store(source("bridge_cafile", &tls.cafile), source("bridge_capath", &tls.capath))?;
        if tls.use_os_certs {
            trust_store.add_system_roots();
        }
        if trust_store.is_empty() {
            return Err(Error::Tls(
                "the bridge has no CA to trust. Set bridge_cafile, run `openssl rehash` on bridge_capath, \
                 or install the system's CA certificates"
                    .into(),
            ));
        }
        let own = match (source("bridge_certfile", &tls.certfile), source("bridge_keyfile", &tls.keyfile)) {
            (Some(certfile), Some(keyfile)) => Some(own_certificate(certfile, keyfile, &trust_store)?),
            (None, None) => None,
            _ => return Err(Error::Tls("bridge_certfile and bridge_keyfile must be given together".into())),
        };
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(ServerVerifier { trust_store, checks_name: !tls.insecure, algorithms });
        let builder = from_version(ClientConfig::builder_with_provider(provider), tls.min_version);
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier.clone());
        let mut config = match own {
            Some(own) => builder.with_client_cert_resolver(own),
            None => builder.with_no_client_auth(),
        };
        if let Some(name) = &tls.alpn {
            if !(1..=255).contains(&name.len()) {
                return Err(Error::Tls("bridge_alpn must have 1 to 255 bytes".into()));
            }
            config.alpn_protocols = vec![name.clone().into_bytes()];
        }
        // rustls counts eight sessions for each host.
        let sessions = Arc::new(ClientSessionMemoryCache::new(8 * 8));
        config.resumption = Resumption::store(sessions.clone());
        config.key_log = key_log(keylog)?;
        Ok(Self { config: Arc::new(config), verifier, sessions })
    }

    pub fn connect(&self, host: &str) -> Result<Tls, transport::Error> {
        let name = ServerName::try_from(host.to_owned());
        let name =
            name.map_err(|_| transport::Error::tls(format!("{host:?} cannot be the name in a certificate")))?;
        let check = ResumptionCheck::OfServer(self.verifier.clone(), self.sessions.clone(), name.clone());
        Ok(Tls::client(ClientConnection::new(Arc::clone(&self.config), name)?, check))
    }
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is small and easy to cross-compile"
)]
pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

pub(super) fn source<'a>(option: &'static str, path: &'a Option<PathBuf>) -> Option<ConfiguredPath<'a>> {
    path.as_deref().map(|path| ConfiguredPath { option, path })
}

pub(super) fn trust_store(
    file: Option<ConfiguredPath>,
    folder: Option<ConfiguredPath>,
) -> Result<TrustStore, Error> {
    let mut trust_store = TrustStore::new(provider().signature_verification_algorithms.all);
    let found = file.into_iter().map(|file| (file, pem::certificates(file)));
    for (source, certificates) in found.chain(folder.into_iter().map(|it| (it, pem::hashed_certificates(it))))
    {
        let added = certificates?.into_iter().try_for_each(|certificate| trust_store.add(certificate));
        added.map_err(|_| source.error("a certificate in it is malformed"))?;
    }
    Ok(trust_store)
}

pub(super) fn own_certificate(
    certfile: ConfiguredPath<'_>,
    keyfile: ConfiguredPath<'_>,
    trust_store: &TrustStore,
) -> Result<Arc<SingleCertAndKey>, Error> {
    let mut own = pem::certified_key(certfile, keyfile, &provider())?;
    trust_store.complete(&mut own.cert);
    Ok(Arc::new(own.into()))
}

pub(super) fn from_version<S: ConfigSide>(
    builder: ConfigBuilder<S, WantsVersions>,
    lowest: TlsVersion,
) -> ConfigBuilder<S, WantsVerifier> {
    let versions: &[_] = match lowest {
        TlsVersion::V12 => &[&rustls::version::TLS13, &rustls::version::TLS12],
        TlsVersion::V13 => &[&rustls::version::TLS13],
    };
    builder.with_protocol_versions(versions).expect("ring has cipher suites for both versions")
}

fn key_log(path: Option<&Path>) -> Result<Arc<dyn KeyLog>, Error> {
    let Some(path) = path else { return Ok(Arc::new(NoKeyLog)) };
    let file = File::options().append(true).create(true).mode(0o600).open(path);
    let file = file.map_err(|error| ConfiguredPath { option: "--tls-keylog", path }.error(error))?;
    Ok(Arc::new(KeyLogFile(file)))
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::HandshakeKind::{self, Full, Resumed};
    use rustls::pki_types::UnixTime;
    use rustls::time_provider::TimeProvider;

    use super::*;
    use crate::transport::Flow;

    /// A day on which the certificates that have expired were still good.
    #[derive(Debug)]
    struct In2020;

    impl TimeProvider for In2020 {
        fn current_time(&self) -> Option<UnixTime> {
            Some(UnixTime::since_unix_epoch(Duration::from_secs(1_590_000_000)))
        }
    }

    /// A listener and a bridge with these certificates. Full handshakes take place in 2020.
    fn pair(server: &str, client: &str) -> (ServerTls, ClientTls) {
        let file = |name: &str| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/certificates").join(name);
        let (cafile, keyfile, identity) = (Some(file("ca.crt")), file("ec.key"), Some(Identity::CommonName));
        let own = (Some(file(client)), Some(keyfile.clone()));
        let bridge =
            BridgeTls { cafile: cafile.clone(), certfile: own.0, keyfile: own.1, ..Default::default() };
        let listener =
            ListenerTls { certfile: file(server), keyfile, cafile, identity, ..Default::default() };
        let (mut server, mut client) =
            (ServerTls::new(&listener, None).unwrap(), ClientTls::new(&bridge, None).unwrap());
        Arc::make_mut(&mut server.config).time_provider = Arc::new(In2020);
        Arc::make_mut(&mut client.config).time_provider = Arc::new(In2020);
        (server, client)
    }

    fn shake(server: &ServerTls, client: &ClientTls) -> Result<HandshakeKind, String> {
        let (mut ends, mut bytes) = ([server.accept(), client.connect("localhost").unwrap()], Vec::new());
        ends[1].flush(&mut bytes);
        let mut outcome = Ok(Flow::Open);
        for turn in 0..6 {
            let input = std::mem::take(&mut bytes);
            outcome = outcome.and(ends[turn % 2].receive(&input, &mut bytes, |_| Ok(Flow::Open)));
        }
        assert_eq!(ends.iter().all(Tls::is_ready), outcome.is_ok());
        outcome.map_err(|error| error.to_string())?;
        assert_eq!(ends[0].identity(), Some("sensor-1"));
        Ok(ends[0].connection.as_ref().unwrap().handshake_kind().unwrap())
    }

    #[test]
    fn sessions_are_resumed_until_either_side_reloads() {
        let ((server, client), (new_server, new_client)) =
            (pair("server.crt", "client.crt"), pair("server.crt", "client.crt"));
        assert_eq!([(); 3].map(|()| shake(&server, &client).unwrap()), [Full, Resumed, Resumed]);
        assert_eq!(shake(&server, &new_client), Ok(Full));
        assert_eq!(shake(&new_server, &client), Ok(Full));
    }

    #[test]
    fn a_session_does_not_outlive_either_certificate_and_is_not_tried_twice() {
        for (server, client) in
            [pair("server-expired.crt", "client.crt"), pair("server.crt", "client-expired.crt")]
        {
            assert_eq!(shake(&server, &client), Ok(Full));
            let error = shake(&server, &client).unwrap_err();
            assert!(error.contains("expired"), "{error}");
            assert_eq!(shake(&server, &client), Ok(Full));
        }
    }
}
