//! Matching the names in a certificate: against the host that was dialled, and against a CA's name constraints.

use rustls::CertificateError::{BadEncoding, NotValidForNameContext};
use rustls::Error;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use x509_parser::error::X509Error;
use x509_parser::prelude::{GeneralName, NameConstraints, X509Certificate, X509Name};

use super::error::refusal;
use super::identity::{assignment, common_name, rfc2253, text};

/// The most pairs of a name and a constraint that are compared for one certificate.
const MAX_COMPARISONS: usize = 1 << 16;

/// Checks that the first certificate of a verified path is for `host`. Its CN counts if it has no other host name.
pub(super) fn verify_host(path: &[X509Certificate<'_>], host: &ServerName<'_>) -> Result<(), Error> {
    let leaf = &path[0];
    let is_host =
        |name: &GeneralName<'_>| matches!(name, GeneralName::DNSName(_) | GeneralName::IPAddress(_));
    let presented = if alternatives(leaf).map_err(|_| BadEncoding)?.iter().any(is_host) {
        match verify_server_name(&ParsedCertificate::try_from(&leaf.as_raw().into())?, host) {
            Err(Error::InvalidCertificate(NotValidForNameContext { presented, .. })) => {
                presented.join(", ").replace(char::is_control, "?")
            }
            verdict => return verdict,
        }
    } else if path.iter().any(|ca| !matches!(ca.name_constraints(), Ok(None))) {
        // Name constraints are not applied to a single-label CN such as `localhost`, so no CN is trusted here.
        return Err(refusal("its CA has name constraints, so it needs a subjectAltName"));
    } else if common_name(leaf.subject()).is_some_and(|pattern| covers(&pattern, host)) {
        return Ok(());
    } else {
        rfc2253(leaf.subject())
    };
    Err(refusal(format!(
        "it is not for the host name {} but for {presented}. Connect by that name",
        host.to_str()
    )))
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

/// The first name in a certificate that the constraints do not allow (RFC 5280 section 4.2.1.10), ready for the log.
/// As in OpenSSL, a leaf's CN counts as a host name if it looks like one and the leaf has no other.
pub(super) fn outside(
    constraints: &NameConstraints<'_>,
    certificate: &X509Certificate<'_>,
    is_leaf: bool,
) -> Result<Option<String>, X509Error> {
    let [permitted, excluded] = [&constraints.permitted_subtrees, &constraints.excluded_subtrees]
        .map(|subtrees| Vec::from_iter(subtrees.iter().flatten().map(|subtree| &subtree.base)));
    let subject = certificate.subject();
    let emails = Vec::from_iter(subject.iter_email().filter_map(text));
    let common_names = Vec::from_iter(subject.iter_common_name().filter_map(text));

    let mut names = alternatives(certificate)?.to_vec();
    if is_leaf && !names.iter().any(|name| matches!(name, GeneralName::DNSName(_))) {
        names.extend(common_names.iter().filter(|it| is_domain(it)).map(|it| GeneralName::DNSName(it)));
    }
    names.extend(emails.iter().map(|email| GeneralName::RFC822Name(email)));
    names.extend(subject.iter().next().map(|_| GeneralName::DirectoryName(subject.clone())));

    let is_unreadable = |name: &GeneralName<'_>| matches!(name, GeneralName::Invalid(..));
    if !(1..=MAX_COMPARISONS / names.len().max(1)).contains(&(permitted.len() + excluded.len()))
        || names.iter().chain(permitted.iter().chain(&excluded).copied()).any(is_unreadable)
    {
        return Err(X509Error::InvalidExtensions);
    }
    let is_allowed = |name: &GeneralName<'_>| {
        let is_same_kind =
            |base: &&&GeneralName<'_>| std::mem::discriminant(**base) == std::mem::discriminant(name);
        let mut permitted = permitted.iter().filter(is_same_kind).peekable();
        (permitted.peek().is_none() || permitted.any(|base| is_within(name, base) == Some(true)))
            && excluded.iter().filter(is_same_kind).all(|base| is_within(name, base) == Some(false))
    };
    Ok(names.iter().find(|name| !is_allowed(name)).map(|name| match name {
        GeneralName::DirectoryName(name) => rfc2253(name),
        _ => name.to_string().replace(char::is_control, "?"),
    }))
}

/// Whether a name is in the subtree at `base`. `None` means undecidable, which fails both a permitted and an
/// excluded subtree.
fn is_within(name: &GeneralName<'_>, base: &GeneralName<'_>) -> Option<bool> {
    use GeneralName::*;
    Some(match (name, base) {
        (DNSName(name), DNSName(base)) => {
            let name = name.strip_suffix('.').unwrap_or(name);
            if base.is_empty() || is_host_within(name, base) || is_host_within(name, &format!(".{base}")) {
                true
            } else if base.split_once('.').is_some_and(|(_, up)| is_host_within(name, &format!("*.{up}"))) {
                // The name is a wildcard that covers both `base` and hosts outside it.
                return None;
            } else {
                false
            }
        }
        (RFC822Name(name), RFC822Name(base)) => {
            let (mailbox, host) = name.rsplit_once('@')?;
            let (only, base) = base.rsplit_once('@').unwrap_or(("", base));
            (only.is_empty() || only == mailbox) && is_host_within(host, base)
        }
        (URI(name), URI(base)) => is_host_within(name.parse::<http::Uri>().ok()?.host()?, base),
        (IPAddress(address), IPAddress(base)) => {
            let (network, mask) = base.split_at(base.len() / 2);
            let mut bytes = address.iter().zip(network).zip(mask);
            address.len() == network.len() && bytes.all(|((ours, theirs), mask)| (ours ^ theirs) & mask == 0)
        }
        (DirectoryName(name), DirectoryName(base)) => folded(name).starts_with(&folded(base)),
        _ => return None,
    })
}

/// A base that starts with a dot stands for every host under it, and any other for one host.
fn is_host_within(host: &str, base: &str) -> bool {
    let start = if base.starts_with('.') { host.len().saturating_sub(base.len()) } else { 0 };
    host.as_bytes()[start..].eq_ignore_ascii_case(base.as_bytes())
}

/// A name's parts without the differences of case and spacing, which do not count (RFC 5280 section 7.1).
fn folded(name: &X509Name<'_>) -> Vec<Vec<String>> {
    let fold = |attribute| match text(attribute) {
        Some(value) => {
            let words = Vec::from_iter(value.split_ascii_whitespace());
            format!("{}={}", attribute.attr_type(), words.join(" ").to_ascii_lowercase())
        }
        None => assignment(attribute),
    };
    name.iter().map(|relative| relative.iter().map(fold).collect()).collect()
}

/// Whether the text has two or more labels, such as a host name has.
fn is_domain(text: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    text.contains('.') && text.split('.').all(is_label)
}

fn alternatives<'a>(certificate: &'a X509Certificate<'_>) -> Result<&'a [GeneralName<'a>], X509Error> {
    Ok(certificate.subject_alternative_name()?.map_or(&[], |names| &names.value.general_names))
}
