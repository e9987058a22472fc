//! The trusted CAs, and the search for a path from a peer's certificate to one of their roots.
//!
//! The verdicts are those of `openssl verify`, because that is what a fleet's certificates were made to pass.
//! webpki, the library behind rustls, checks the signatures but cannot do the rest. It cannot read X.509 version 1
//! or a CA's certificate used as a peer's own, both of which the usual `openssl` recipes make. It also ignores key
//! usage and a root's dates, and applies no name constraint to a subject, which is where user names come from.

use std::collections::{HashMap, HashSet};

use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, Error};
use x509_parser::asn1_rs::ToDer;
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Name, X509Version};

use super::error::{WEAK_SIGNATURE, refusal};
use super::identity::rfc2253;
use super::path::{Requirements, is_self_issued};

/// The most CAs between a certificate and its root.
const MAX_INTERMEDIATES: usize = 6;
/// The most signatures that are checked for one peer, which could otherwise waste time by sending many CAs of one
/// name.
const MAX_SIGNATURES: usize = 32;

/// The certificates of a CA file. A root ends a path. An intermediate CA only saves the peer from sending it. Any
/// other certificate is pinned: a peer may present it as its own, but it signs for no other.
#[derive(Debug)]
pub(super) struct TrustStore {
    /// By the DER form of their subjects. There are several of one name while a key is being replaced.
    cas: HashMap<Vec<u8>, Vec<CertificateDer<'static>>>,
    pinned: HashSet<Vec<u8>>,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

impl TrustStore {
    pub(super) fn new(algorithms: &'static [&'static dyn SignatureVerificationAlgorithm]) -> Self {
        Self { cas: HashMap::new(), pinned: HashSet::new(), algorithms }
    }

    pub(super) fn add_system_roots(&mut self) {
        for certificate in rustls_native_certs::load_native_certs().certs {
            // Skip a root that cannot be parsed, and keep the rest.
            let _ = self.add(certificate);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cas.is_empty() && self.pinned.is_empty()
    }

    pub(super) fn add(&mut self, der: CertificateDer<'static>) -> Result<(), Error> {
        let certificate = parse(&der)?;
        if is_authority(&certificate) {
            self.cas.entry(certificate.subject().as_raw().to_vec()).or_default().push(der);
        } else {
            self.pinned.insert(der.to_vec());
        }
        Ok(())
    }

    /// The CAs with this subject.
    pub(super) fn named(&self, name: &X509Name<'_>) -> impl Iterator<Item = X509Certificate<'_>> + use<'_> {
        self.cas.get(name.as_raw()).into_iter().flatten().filter_map(|der| parse(der).ok())
    }

    /// Adds the intermediate CAs to a lone certificate. OpenSSL does, so `cafile chain.pem` is a common recipe.
    pub(super) fn complete(&self, chain: &mut Vec<CertificateDer<'static>>) {
        if chain.len() > 1 {
            return;
        }
        while chain.len() <= MAX_INTERMEDIATES
            && let Some(Ok(last)) = chain.last().map(parse)
            && let Some(ca) =
                self.named(last.issuer()).find(|ca| !is_root(ca) && self.check_signature(ca, &last).is_ok())
        {
            chain.push(ca.as_raw().to_vec().into());
        }
    }

    /// Finds a path that meets the requirements: the peer's certificate first, then each CA up to a trusted root.
    pub(super) fn verify<'a>(
        &'a self,
        leaf: &'a CertificateDer<'_>,
        sent: &'a [CertificateDer<'_>],
        requirements: Requirements,
    ) -> Result<Vec<X509Certificate<'a>>, Error> {
        let mut search = Search {
            trust_store: self,
            sent: sent.iter().map(parse).collect::<Result<_, _>>()?,
            requirements,
            path: vec![parse(leaf)?],
            signatures_left: MAX_SIGNATURES,
            refusal: None,
            dead_end: None,
        };
        let own = &search.path[0];
        if is_root(own) && self.named(own.subject()).any(|root| root.as_raw() == own.as_raw()) {
            requirements.check(&search.path).map(|()| search.path)
        } else if search.extend_to_root() {
            Ok(search.path)
        } else if let Some(refusal) = search.refusal {
            Err(refusal)
        } else if self.pinned.contains(&**leaf) {
            requirements.check(&search.path).map(|()| search.path)
        } else {
            Err(search.dead_end.unwrap_or(CertificateError::UnknownIssuer.into()))
        }
    }

    fn check_signature(&self, ca: &X509Certificate<'_>, signed: &X509Certificate<'_>) -> Result<(), Error> {
        // RFC 5280 section 4.1.1.2: the algorithm is named twice, and only one of the two is signed.
        let (named, signature) = (&signed.signature_algorithm, &signed.signature_value);
        if *named != signed.tbs_certificate.signature || signature.unused_bits != 0 {
            return Err(CertificateError::BadSignature.into());
        }
        let mut identifier = named.algorithm.to_der_vec().unwrap_or_default();
        identifier.extend(named.parameters.iter().flat_map(|it| it.to_der_vec().unwrap_or_default()));
        let mut algorithms =
            self.algorithms.iter().filter(|it| *it.signature_alg_id() == *identifier).peekable();
        algorithms.peek().ok_or_else(|| refusal(WEAK_SIGNATURE))?;

        let key = SubjectPublicKeyInfoDer::from(ca.public_key().raw);
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let text = signed.tbs_certificate.as_ref();
        let is_genuine = algorithms.any(|it| key.verify_signature(*it, text, &signature.data).is_ok());
        is_genuine.then_some(()).ok_or(CertificateError::BadSignature.into())
    }
}

/// A depth-first search, since a CA may have been renewed, or signed by two others.
struct Search<'a> {
    trust_store: &'a TrustStore,
    /// The CAs that the peer sent.
    sent: Vec<X509Certificate<'a>>,
    requirements: Requirements,
    path: Vec<X509Certificate<'a>>,
    signatures_left: usize,
    /// The error of the first path that reached a root but failed the requirements.
    refusal: Option<Error>,
    /// Why the first path that reached no root ended, if the cause is more specific than an unknown issuer.
    dead_end: Option<Error>,
}

impl Search<'_> {
    /// Extends the path to a root, and says whether it could. If not, the path is left as it was.
    fn extend_to_root(&mut self) -> bool {
        let last = self.path.len() - 1;
        let issuer = self.path[last].issuer();
        let trusted = self.trust_store.named(issuer).map(|ca| (ca, true));
        let sent = self.sent.iter().filter(|ca| ca.subject().as_raw() == issuer.as_raw() && !is_root(ca));
        let candidates = Vec::from_iter(trusted.chain(sent.map(|ca| (ca.clone(), false))));
        for (ca, is_trusted) in candidates {
            let is_loop = self.path[1..].iter().any(|known| known.as_raw() == ca.as_raw());
            if is_loop || self.signatures_left == 0 {
                continue;
            }
            self.signatures_left -= 1;
            if let Err(error) = self.trust_store.check_signature(&ca, &self.path[last]) {
                self.dead_end.get_or_insert(error);
                continue;
            }
            self.path.push(ca);
            if is_root(&self.path[last + 1]) {
                match self.requirements.check(&self.path) {
                    Ok(()) => return true,
                    Err(error) => _ = self.refusal.get_or_insert(error),
                }
            } else if last < MAX_INTERMEDIATES && self.extend_to_root() {
                return true;
            } else if is_trusted {
                let [ca, root] = [self.path[last + 1].subject(), self.path[last + 1].issuer()].map(rfc2253);
                let cause =
                    format!("the CA file has the intermediate CA {ca}, but no root for it. Add {root}");
                self.dead_end.get_or_insert(refusal(cause));
            }
            self.path.pop();
        }
        false
    }
}

pub(super) fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(CertificateError::BadEncoding.into()),
    }
}

/// A version 1 certificate cannot say that it is a CA's, so OpenSSL takes a self-signed one to be.
fn is_authority(certificate: &X509Certificate<'_>) -> bool {
    certificate.is_ca() || (certificate.version() == X509Version::V1 && is_self_issued(certificate))
}

/// Whether a CA is its own issuer, by name and by key identifier. As in OpenSSL its signature is not checked, for
/// it proves nothing, and old roots use SHA-1.
fn is_root(ca: &X509Certificate<'_>) -> bool {
    let (mut own_key, mut issuers_key) = (None, None);
    for extension in ca.extensions() {
        match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(key) => own_key = Some(key),
            ParsedExtension::AuthorityKeyIdentifier(issuer) => issuers_key = issuer.key_identifier.as_ref(),
            _ => {}
        }
    }
    is_self_issued(ca) && own_key.zip(issuers_key).is_none_or(|(own, issuers)| own == issuers)
}
