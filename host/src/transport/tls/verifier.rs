//! The rules of [`trust`](super::trust), in the form that rustls calls.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::names::verify_host;
use super::path::{Purpose, Requirements};
use super::revocation::Revocations;
use super::trust::{TrustStore, parse};

/// The methods that both of rustls's traits have. They check that the peer holds its certificate's key.
macro_rules! handshake_signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, &public_key(certificate)?, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = public_key(certificate)?;
            verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

/// Checks the certificates of a listener's clients.
#[derive(Debug)]
pub(super) struct ClientVerifier {
    pub(super) trust_store: TrustStore,
    pub(super) revocations: Option<Revocations>,
    pub(super) checks_dates: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl ClientVerifier {
    /// Without `now`, no date is checked.
    pub(super) fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: Option<UnixTime>,
    ) -> Result<(), Error> {
        let requirements = Requirements { purpose: Purpose::Client, now: now.filter(|_| self.checks_dates) };
        let path = self.trust_store.verify(leaf, intermediates, requirements)?;
        self.revocations.as_ref().map_or(Ok(()), |revocations| revocations.check(&path, now))
    }
}

impl ClientCertVerifier for ClientVerifier {
    /// Sends no list of acceptable CAs, as in Mosquitto, because a long list overflows small clients.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, intermediates, Some(now)).map(|()| ClientCertVerified::assertion())
    }

    handshake_signature_methods!();
}

/// Checks the certificate of a bridge's remote broker.
#[derive(Debug)]
pub(super) struct ServerVerifier {
    pub(super) trust_store: TrustStore,
    pub(super) checks_name: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let requirements = Requirements { purpose: Purpose::Server, now: Some(now) };
        let path = self.trust_store.verify(leaf, intermediates, requirements)?;
        if self.checks_name {
            verify_host(&path, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    handshake_signature_methods!();
}

/// Accepts any certificate, as libpq does when it has no CA and `sslmode` asks only for encryption.
#[cfg(feature = "postgres")]
#[derive(Debug)]
pub(super) struct AnyServer {
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

#[cfg(feature = "postgres")]
impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _host: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    handshake_signature_methods!();
}

/// The counterpart of `verify_tls13_signature_with_raw_key`, which rustls lacks.
fn verify_tls12_signature(
    message: &[u8],
    key: &SubjectPublicKeyInfoDer<'_>,
    signature: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    let key = webpki::RawPublicKeyEntity::try_from(key).map_err(|_| CertificateError::BadEncoding)?;
    // In TLS 1.2 a scheme does not fix the curve, so it stands for several algorithms.
    let schemes = algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
    let mut candidates = schemes.flat_map(|(_, algorithms)| *algorithms);
    if candidates.any(|algorithm| key.verify_signature(*algorithm, message, signature.signature()).is_ok()) {
        Ok(HandshakeSignatureValid::assertion())
    } else {
        Err(CertificateError::BadSignature.into())
    }
}

fn public_key(der: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    Ok(parse(der)?.public_key().raw.to_vec().into())
}
