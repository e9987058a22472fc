//! `crlfile`.
//!
//! rustls can check revocation, but neither of a version 1 certificate nor from a version 1 list, and `openssl`
//! makes both unless it is told otherwise.

use std::collections::{HashMap, HashSet};

use rustls::pki_types::UnixTime;
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate};
use x509_parser::time::ASN1Time;

use super::error::{SetupError, Source, refusal};
use super::identity::rfc2253;
use super::pem;
use super::trust::Authorities;

/// What the CAs have revoked, by the DER form of their names.
#[derive(Debug)]
pub(super) struct Revocations(HashMap<Vec<u8>, Issuer>);

#[derive(Debug, Default)]
struct Issuer {
    serials: HashSet<Vec<u8>>,
    /// When the last of its lists runs out; `None` is never.
    next_update: Option<ASN1Time>,
}

impl Revocations {
    pub(super) fn load(source: Source<'_>, authorities: &Authorities) -> Result<Self, SetupError> {
        let mut issuers = HashMap::<_, Issuer>::new();
        for der in pem::revocation_lists(source)? {
            let (_, list) = CertificateRevocationList::from_der(&der).map_err(|error| source.error(error))?;
            // The list of an intermediate CA that only clients present is taken on the operator's word.
            let mut signers = authorities.named(list.issuer()).peekable();
            if signers.peek().is_some() && !signers.any(|ca| list.verify_signature(ca.public_key()).is_ok()) {
                let name = rfc2253(list.issuer());
                return Err(source.error(format!("the list is not signed by the trusted CA named {name}")));
            }
            let first = Issuer { next_update: list.next_update(), ..Issuer::default() };
            let issuer = issuers.entry(list.issuer().as_raw().to_vec()).or_insert(first);
            issuer.next_update = issuer.next_update.zip(list.next_update()).map(|(old, new)| old.max(new));
            issuer
                .serials
                .extend(list.iter_revoked_certificates().map(|revoked| revoked.serial().to_bytes_be()));
        }
        Ok(Self(issuers))
    }

    /// As in OpenSSL, a certificate passes only if its CA has a current list that does not name it.
    /// Nor may any of the CAs above it be revoked.
    pub(super) fn check(
        &self,
        leaf: &X509Certificate<'_>,
        issuers: &[X509Certificate<'_>],
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        if std::iter::once(leaf).chain(issuers).any(|certificate| self.names(certificate)) {
            return Err(rustls::CertificateError::Revoked.into());
        }
        let Some(issuer) = self.0.get(leaf.issuer().as_raw()) else {
            return Err(refusal(format!("crlfile has no list from its CA, {}", rfc2253(leaf.issuer()))));
        };
        match issuer.next_update {
            Some(end) if super::trust::unix_time(end) < now => Err(refusal(format!(
                "its CA's list in crlfile ran out on {end}. Issue a new one, and reload"
            ))),
            _ => Ok(()),
        }
    }

    fn names(&self, certificate: &X509Certificate<'_>) -> bool {
        let issuer = self.0.get(certificate.issuer().as_raw());
        issuer.is_some_and(|issuer| issuer.serials.contains(&certificate.serial.to_bytes_be()))
    }
}
