//! TLS to PostgreSQL, with the meaning that libpq gives to `sslmode` and `sslrootcert`.

use std::env;
use std::sync::Arc;

use rustls::ClientConfig;

use super::error::ConfiguredPath;
use super::setup::{from_version, own_certificate, provider, source, trust_store};
use super::verifier::{AnyServer, ServerVerifier};
use crate::Error;
use crate::config::{DatabaseUrl, RootCertificates, SslMode, TlsVersion};

/// Reads the files that the URL names.
pub(crate) fn database_tls(url: &DatabaseUrl) -> Result<ClientConfig, Error> {
    let file = match &url.root_certificates {
        RootCertificates::File(path) => Some(path.clone()),
        RootCertificates::Usual => {
            env::home_dir().map(|home| home.join(".postgresql/root.crt")).filter(|path| path.exists())
        }
        RootCertificates::System => None,
    };
    let mut trust_store = trust_store(source("sslrootcert", &file), None)?;
    if url.root_certificates == RootCertificates::System {
        trust_store.add_system_roots();
    }
    if trust_store.is_empty() && url.ssl_mode >= SslMode::VerifyCa {
        let advice =
            "there is no CA to check the database's certificate with. Set sslrootcert in persistence_url";
        return Err(Error::Tls(advice.into()));
    }
    let own = url.own_certificate.as_ref().map(|(certificate, key)| {
        let certificate = ConfiguredPath { option: "sslcert", path: certificate };
        own_certificate(certificate, ConfiguredPath { option: "sslkey", path: key }, &trust_store)
    });
    let algorithms = provider().signature_verification_algorithms;
    let builder = from_version(ClientConfig::builder_with_provider(provider()), TlsVersion::V12).dangerous();
    // In every mode, libpq checks the chain if it has a CA.
    let builder = builder.with_custom_certificate_verifier(if trust_store.is_empty() {
        Arc::new(AnyServer { algorithms })
    } else {
        Arc::new(ServerVerifier { trust_store, checks_name: url.ssl_mode == SslMode::VerifyFull, algorithms })
    });
    Ok(match own.transpose()? {
        Some(own) => builder.with_client_cert_resolver(own),
        None => builder.with_no_client_auth(),
    })
}
