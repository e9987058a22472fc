//! The rules of [`trust`](super::trust), in the form that rustls calls.

use std::sync::Arc;

use rustls::CertificateError::{ExpiredContext, NotValidYetContext};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::SetupError;
use super::revocation::Revocations;
use super::trust::{Authorities, Chain, MAX_INTERMEDIATES, Purpose, parse, unix_time};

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
            verify_tls13_signature_with_raw_key(
                message,
                &public_key(certificate)?,
                signature,
                &self.algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

/// Checks the certificates of a listener's clients.
#[derive(Debug)]
pub(super) struct ClientCheck {
    authorities: Authorities,
    /// `None` if every trusted certificate is pinned.
    webpki: Option<Arc<dyn ClientCertVerifier>>,
    revocations: Option<Revocations>,
    checks_dates: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCheck {
    pub(super) fn new(
        authorities: Authorities,
        revocations: Option<Revocations>,
        checks_dates: bool,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, SetupError> {
        if authorities.is_empty() {
            return Err(SetupError(
                "client certificates need a cafile, or a capath that `openssl rehash` has indexed".into(),
            ));
        }
        let roots = Arc::new(authorities.roots().clone());
        let webpki = WebPkiClientVerifier::builder_with_provider(roots, Arc::clone(provider)).build().ok();
        Ok(Self {
            authorities,
            webpki,
            revocations,
            checks_dates,
            algorithms: provider.signature_verification_algorithms,
        })
    }
}

impl ClientCertVerifier for ClientCheck {
    /// None, as in Mosquitto: a long list overflows small clients.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let chain = Chain::parse(leaf, intermediates)?;
        let verify_at = |time| {
            chain.verify(&self.authorities, Purpose::Client, time, || {
                let webpki = self.webpki.as_ref().ok_or(CertificateError::UnknownIssuer)?;
                webpki.verify_client_cert(leaf, intermediates, time).map(drop)
            })
        };
        let mut verdict = verify_at(now);
        if !self.checks_dates {
            // If the chain was ever valid, it was so at the moment when one of its certificates began.
            for link in chain.iter().take(1 + MAX_INTERMEDIATES) {
                if let Err(Error::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. })) =
                    verdict
                {
                    verdict = verify_at(unix_time(link.validity().not_before));
                }
            }
        }
        verdict?;
        if let Some(revocations) = &self.revocations {
            revocations.check(&chain.leaf, &chain.issuers(&self.authorities), now)?;
        }
        Ok(ClientCertVerified::assertion())
    }

    handshake_signature_methods!();
}

/// Checks the certificate of a bridge's far broker.
#[derive(Debug)]
pub(super) struct ServerCheck {
    pub(super) authorities: Authorities,
    pub(super) checks_name: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ServerCheck {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let chain = Chain::parse(leaf, intermediates)?;
        chain.verify(&self.authorities, Purpose::Server, now, || {
            let (leaf, roots) = (ParsedCertificate::try_from(leaf)?, self.authorities.roots());
            verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, self.algorithms.all)
        })?;
        if self.checks_name {
            chain.verify_name(&self.authorities, host)?;
        }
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
