//! Deciding whether to trust a peer's certificate.
//!
//! webpki, the library behind rustls, decides for every certificate that it can read. It turns away three kinds
//! that the usual `openssl` recipes make and that fleets already carry:
//!
//! - X.509 version 1, and a self-signed CA certificate used as a peer's own. These pass if they are in date and
//!   a trusted CA signed them directly, so no chain is built here.
//! - A server's name given only as the CN. This counts if the certificate has no alternative name.
//!
//! None of them passes under a CA with name constraints, which could not be enforced on it.
//!
//! webpki lets any anchor sign, so it is given only CAs. Any other trusted certificate is pinned: it passes if it is
//! in date, and vouches for no other.

use std::collections::HashSet;
use std::time::Duration;

use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};
use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Name, X509Version};
use x509_parser::time::ASN1Time;

use super::error::{SetupError, Source, WEAK_SIGNATURE, refusal};
use super::identity::{common_name, rfc2253};

/// The longest chain that is looked at, as in webpki.
pub(super) const MAX_INTERMEDIATES: usize = 6;

/// The end of a connection that a certificate is shown for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Client,
    Server,
}

/// The trusted CAs, and the certificates that are trusted only as themselves.
#[derive(Debug)]
pub(super) struct Authorities {
    roots: RootCertStore,
    /// The certificate of each of `roots`.
    certificates: Vec<CertificateDer<'static>>,
    pinned: HashSet<Vec<u8>>,
}

impl Authorities {
    pub(super) fn new() -> Self {
        Self { roots: RootCertStore::empty(), certificates: Vec::new(), pinned: HashSet::new() }
    }

    pub(super) fn roots(&self) -> &RootCertStore {
        &self.roots
    }

    pub(super) fn is_empty(&self) -> bool {
        self.certificates.is_empty() && self.pinned.is_empty()
    }

    pub(super) fn add(&mut self, certificate: CertificateDer<'static>) -> Result<(), Error> {
        if is_authority(&parse(&certificate)?) {
            self.roots.add(certificate.clone())?;
            self.certificates.push(certificate);
        } else {
            self.pinned.insert(certificate.to_vec());
        }
        Ok(())
    }

    pub(super) fn add_all(
        &mut self,
        source: Source<'_>,
        certificates: Vec<CertificateDer<'static>>,
    ) -> Result<(), SetupError> {
        let added = certificates.into_iter().try_for_each(|certificate| self.add(certificate));
        added.map_err(|_| source.error("a certificate in it is malformed"))
    }

    /// The CAs with this subject. There are several while a key is being replaced.
    pub(super) fn named<'a>(
        &'a self,
        name: &X509Name<'_>,
    ) -> impl Iterator<Item = X509Certificate<'a>> + use<'a> {
        let name = name.as_raw().to_vec();
        // An anchor's subject lacks the DER header, so this only saves parsing the rest.
        let likely = self.roots.roots.iter().zip(&self.certificates).filter({
            let name = name.clone();
            move |(anchor, _)| name.ends_with(&anchor.subject)
        });
        likely.filter_map(|(_, der)| parse(der).ok()).filter(move |ca| ca.subject().as_raw() == name)
    }

    /// Adds the intermediate CAs to a lone certificate. OpenSSL does, so `cafile chain.pem` is a common recipe.
    pub(super) fn complete(&self, chain: &mut Vec<CertificateDer<'static>>) {
        if chain.len() > 1 {
            return;
        }
        while chain.len() <= MAX_INTERMEDIATES
            && let Some(Ok(last)) = chain.last().map(parse)
            && let Some(ca) =
                self.named(last.issuer()).find(|ca| !is_self_issued(ca) && has_signed(ca, &last))
        {
            chain.push(ca.as_raw().to_vec().into());
        }
    }

    fn pins(&self, leaf: &X509Certificate<'_>) -> bool {
        self.pinned.contains(leaf.as_raw())
    }

    /// Checks a certificate that is pinned, or of the first kind above.
    fn verify_directly(
        &self,
        leaf: &X509Certificate<'_>,
        purpose: Purpose,
        now: UnixTime,
    ) -> Result<(), Error> {
        if [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&leaf.signature_algorithm.algorithm) {
            return Err(refusal(WEAK_SIGNATURE));
        }
        let vouches = |ca: X509Certificate<'_>| !has_name_constraints(&ca) && has_signed(&ca, leaf);
        if !self.pins(leaf) && !self.named(leaf.issuer()).any(vouches) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        let (not_before, not_after) =
            (unix_time(leaf.validity().not_before), unix_time(leaf.validity().not_after));
        if now < not_before {
            return Err(CertificateError::NotValidYetContext { time: now, not_before }.into());
        }
        if now > not_after {
            return Err(CertificateError::ExpiredContext { time: now, not_after }.into());
        }
        let usage = leaf.extended_key_usage().map_err(|_| CertificateError::BadEncoding)?;
        match (purpose, usage.map(|extension| extension.value)) {
            (Purpose::Client, Some(usage)) if !usage.client_auth => {
                Err(refusal("its extended key usage lacks clientAuth"))
            }
            (Purpose::Server, Some(usage)) if !usage.server_auth => {
                Err(refusal("its extended key usage lacks serverAuth"))
            }
            _ => Ok(()),
        }
    }
}

/// What a peer presented.
pub(super) struct Chain<'a> {
    pub(super) leaf: X509Certificate<'a>,
    pub(super) intermediates: Vec<X509Certificate<'a>>,
}

impl<'a> Chain<'a> {
    pub(super) fn parse(
        leaf: &'a CertificateDer<'_>,
        intermediates: &'a [CertificateDer<'_>],
    ) -> Result<Self, Error> {
        Ok(Self {
            leaf: parse(leaf)?,
            intermediates: intermediates.iter().map(parse).collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &X509Certificate<'a>> {
        std::iter::once(&self.leaf).chain(&self.intermediates)
    }

    /// The intermediates, and every trusted CA above them or the leaf, whether or not the peer sent it.
    pub(super) fn issuers(&self, authorities: &'a Authorities) -> Vec<X509Certificate<'a>> {
        let mut path = Vec::from_iter(self.iter().cloned());
        let mut climbed = 0;
        while let Some(link) = path.get(climbed) {
            let is_new = |ca: &X509Certificate<'_>| path.iter().all(|known| known.as_raw() != ca.as_raw());
            let above = authorities.named(link.issuer()).filter(|ca| is_new(ca) && has_signed(ca, link));
            let above = Vec::from_iter(above);
            path.extend(above);
            climbed += 1;
        }
        path.split_off(1)
    }

    /// Checks the chain here if it is pinned or of the first kind above, and with `webpki` if not.
    pub(super) fn verify(
        &self,
        authorities: &Authorities,
        purpose: Purpose,
        now: UnixTime,
        webpki: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let is_root = self.leaf.is_ca() && is_self_issued(&self.leaf);
        if self.leaf.version() != X509Version::V1 && !is_root && !authorities.pins(&self.leaf) {
            return webpki();
        }
        let has_intermediate = self.intermediates.iter().any(|ca| !is_self_issued(ca));
        match authorities.verify_directly(&self.leaf, purpose, now) {
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer)) if has_intermediate => {
                Err(refusal(format!(
                    "it is X.509 version 1, so the CA that signed it must itself be in the CA file: {}",
                    rfc2253(self.leaf.issuer())
                )))
            }
            verdict => verdict,
        }
    }

    pub(super) fn verify_name(&self, authorities: &Authorities, host: &ServerName<'_>) -> Result<(), Error> {
        let alternatives = self.leaf.subject_alternative_name().map_err(|_| CertificateError::BadEncoding)?;
        let is_host =
            |name: &GeneralName<'_>| matches!(name, GeneralName::DNSName(_) | GeneralName::IPAddress(_));
        let presented = if alternatives.is_some_and(|names| names.value.general_names.iter().any(is_host)) {
            match verify_server_name(&ParsedCertificate::try_from(&self.leaf.as_raw().into())?, host) {
                Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                    presented,
                    ..
                })) => presented.join(", ").replace(char::is_control, "?"),
                verdict => return verdict,
            }
        } else if self.is_constrained(authorities) {
            return Err(refusal("its CA has name constraints, so it needs a subjectAltName"));
        } else if common_name(self.leaf.subject()).is_some_and(|pattern| covers(&pattern, host)) {
            return Ok(());
        } else {
            rfc2253(self.leaf.subject())
        };
        Err(refusal(format!(
            "it is not for the host name {} but for {presented}. Dial that name, or set bridge_insecure true",
            host.to_str()
        )))
    }

    fn is_constrained(&self, authorities: &Authorities) -> bool {
        self.iter().any(|certificate| {
            has_name_constraints(certificate)
                || authorities.named(certificate.issuer()).any(|ca| has_name_constraints(&ca))
        })
    }
}

/// Whether a CN names a host. A wildcard stands for the whole first label, above at least two more.
fn covers(pattern: &str, host: &ServerName<'_>) -> bool {
    let name = host.to_str();
    let name = name.strip_suffix('.').unwrap_or(&name);
    match (pattern.strip_prefix("*."), host) {
        (Some(parent), ServerName::DnsName(_)) => {
            parent.contains('.')
                && name.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(parent))
        }
        _ => pattern.eq_ignore_ascii_case(name),
    }
}

pub(super) fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(CertificateError::BadEncoding.into()),
    }
}

pub(super) fn unix_time(time: ASN1Time) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(time.timestamp().try_into().unwrap_or(0)))
}

fn has_signed(ca: &X509Certificate<'_>, certificate: &X509Certificate<'_>) -> bool {
    // RFC 5280 section 4.1.1.2: the algorithm is named twice, and only one of the two is signed.
    certificate.signature_algorithm == certificate.tbs_certificate.signature
        && certificate.verify_signature(Some(ca.public_key())).is_ok()
}

fn is_self_issued(certificate: &X509Certificate<'_>) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

fn has_name_constraints(ca: &X509Certificate<'_>) -> bool {
    !matches!(ca.name_constraints(), Ok(None))
}

/// A version 1 certificate cannot say that it is a CA's, so OpenSSL takes a self-signed one to be.
fn is_authority(certificate: &X509Certificate<'_>) -> bool {
    certificate.is_ca() || (certificate.version() == X509Version::V1 && is_self_issued(certificate))
}
