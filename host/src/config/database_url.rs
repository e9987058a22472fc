//! `persistence_url`: a PostgreSQL connection URL, with the meaning that libpq gives it.
//!
//! No error quotes the URL, since a password with a character that should have been escaped can end up in any part.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use hikyaku_core::config::Secret;
use hikyaku_core::log::Escaped;
use percent_encoding::percent_decode_str;

use super::value::{Outcome, from_value};

const DEFAULT_PORT: u16 = 5432;
const PARAMETERS: &str = "application_name, channel_binding, connect_timeout, dbname, host, options, password, \
    port, sslcert, sslkey, sslmode, sslrootcert, target_session_attrs and user";

/// How to reach a PostgreSQL database. It is made by parsing a URL, and displays only its hosts and its database.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatabaseUrl {
    /// Each is a name, an address, or the folder of a Unix socket, with its port.
    pub(crate) hosts: Vec<(String, u16)>,
    pub(crate) database: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<Secret>,
    pub(crate) options: Option<String>,
    pub(crate) application_name: Option<String>,
    /// For each host.
    pub(crate) connect_timeout: Duration,
    pub(crate) ssl_mode: SslMode,
    pub(crate) root_certificates: RootCertificates,
    /// `sslcert` and `sslkey`.
    pub(crate) own_certificate: Option<(PathBuf, PathBuf)>,
    /// `None` is `prefer`.
    pub(crate) channel_binding: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RootCertificates {
    /// `~/.postgresql/root.crt`, if it is there.
    Usual,
    File(PathBuf),
    System,
}

from_value! {
    DatabaseUrl: |value| value.word().parse();
}

impl std::str::FromStr for DatabaseUrl {
    type Err = String;

    fn from_str(url: &str) -> Outcome<Self> {
        let mut parameters = parameters(url)?;
        let mut take = |name: &str| parameters.remove(name).filter(|value| !value.is_empty());
        // To ignore these two variables would silently turn off a check that the operator has asked for.
        let from_environment = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let root_certificates = match take("sslrootcert").or_else(|| from_environment("PGSSLROOTCERT")) {
            None => RootCertificates::Usual,
            Some(name) if name == "system" => RootCertificates::System,
            Some(path) => RootCertificates::File(path.into()),
        };
        let ssl_mode = take("sslmode").or_else(|| from_environment("PGSSLMODE"));
        if !matches!(take("target_session_attrs").as_deref(), None | Some("any" | "read-write" | "primary")) {
            return Err("a hub needs the primary, so target_session_attrs can only be read-write".into());
        }
        let url = Self {
            hosts: hosts(&take("host").unwrap_or_default(), &take("port").unwrap_or_default())?,
            database: take("dbname"),
            user: take("user"),
            password: take("password").map(Secret::new),
            options: take("options"),
            application_name: take("application_name"),
            connect_timeout: match take("connect_timeout").map_or(Ok(2), |seconds| seconds.parse::<u16>()) {
                Ok(seconds @ 1..) => Duration::from_secs(seconds.into()),
                _ => return Err("connect_timeout must be a number of seconds, from 1".into()),
            },
            ssl_mode: SslMode::new(ssl_mode.as_deref(), &root_certificates)?,
            root_certificates,
            own_certificate: match (take("sslcert"), take("sslkey")) {
                (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
                (None, None) => None,
                _ => return Err("sslcert and sslkey must be given together".into()),
            },
            channel_binding: match take("channel_binding").as_deref() {
                None | Some("prefer") => None,
                Some("require") => Some(true),
                Some("disable") => Some(false),
                Some(_) => return Err("channel_binding must be disable, prefer or require".into()),
            },
        };
        if parameters.is_empty() { Ok(url) } else { Err(format!("the only parameters are {PARAMETERS}")) }
    }
}

impl SslMode {
    fn new(name: Option<&str>, roots: &RootCertificates) -> Outcome<Self> {
        let is_system = *roots == RootCertificates::System;
        Ok(match name.unwrap_or(if is_system { "verify-full" } else { "prefer" }) {
            "verify-full" => Self::VerifyFull,
            // Anybody can get a certificate from a public authority, so only its name proves anything.
            _ if is_system => return Err("sslrootcert=system needs sslmode=verify-full".into()),
            "verify-ca" => Self::VerifyCa,
            "require" => Self::Require,
            "prefer" => Self::Prefer,
            "allow" => Self::Allow,
            "disable" => Self::Disable,
            _ => {
                return Err(
                    "sslmode must be disable, allow, prefer, require, verify-ca or verify-full".into()
                );
            }
        })
    }
}

/// Every part of a URL under the name of its parameter. A parameter in the query replaces that part.
fn parameters(url: &str) -> Outcome<BTreeMap<String, String>> {
    let rest = ["postgresql://", "postgres://"].iter().find_map(|scheme| url.strip_prefix(scheme));
    let rest = rest.ok_or("expected a URL, as in postgresql://USER@HOST:PORT/DATABASE")?;
    let (login, rest) = rest.split_once('@').unwrap_or(("", rest));
    if login.contains(['/', '?']) || rest.contains('@') {
        return Err("write @ as %40, / as %2F and ? as %3F where they are part of a value".into());
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(split_address).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let parts =
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    let query = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let decode = |text| {
        let text = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains('\0'));
        text.map(String::from).ok_or("an escape with % gives something that is not text")
    };
    let pairs = parts.into_iter().map(Some).chain(query).map(|pair| {
        let (name, value) = pair.ok_or("a parameter has no `=`")?;
        Ok((decode(name)?, decode(value)?))
    });
    pairs.collect()
}

/// A host and its port, which may be empty. An IPv6 address is in brackets.
fn split_address(address: &str) -> (&str, &str) {
    match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, port)) => (host, port.strip_prefix(':').unwrap_or(port)),
        None => address.split_once(':').unwrap_or((address, "")),
    }
}

fn hosts(hosts: &str, ports: &str) -> Outcome<Vec<(String, u16)>> {
    let port = |text: &str| if text.is_empty() { Some(DEFAULT_PORT) } else { text.parse().ok() };
    let ports: Option<Vec<_>> = ports.split(',').map(|text| port(text).filter(|&port| port > 0)).collect();
    let (hosts, ports) = (Vec::from_iter(hosts.split(',')), ports.ok_or("a port must be from 1 to 65535")?);
    if hosts.contains(&"") {
        return Err("a host is missing. For a Unix socket, write ?host=/var/run/postgresql".into());
    }
    if ports.len() != 1 && ports.len() != hosts.len() {
        return Err("give one port, or one for each host".into());
    }
    Ok(hosts.into_iter().map(String::from).zip(ports.into_iter().cycle()).collect())
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = Vec::from_iter(self.hosts.iter().map(|(host, port)| format!("{}:{port}", Escaped(host))));
        write!(out, "{}/{}", hosts.join(","), Escaped(self.database.as_deref().unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> DatabaseUrl {
        url.parse().unwrap()
    }

    #[test]
    fn every_part_is_read_and_the_password_is_never_shown() {
        let url = parse("postgres://me:se%40same@a,[::1]:6,%2Frun:7/d%20b?sslmode=verify-ca&sslrootcert=/ca");
        assert_eq!(url.hosts, [("a".into(), 5432), ("::1".into(), 6), ("/run".into(), 7)]);
        assert_eq!((url.user.as_deref(), url.database.as_deref()), (Some("me"), Some("d b")));
        assert_eq!(url.password, Some(Secret::new("se@same")));
        assert_eq!(url.ssl_mode, SslMode::VerifyCa);
        assert_eq!(url.root_certificates, RootCertificates::File("/ca".into()));
        assert!(!format!("{url} {url:?}").contains("same"));
        assert_eq!(parse("postgresql:///d?host=a,b&port=6&user=me"), parse("postgresql://me@a:6,b:6/d"));
        assert_eq!(parse("postgresql://a?sslrootcert=system").ssl_mode, SslMode::VerifyFull);
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for url in [
            "host=a password=sesame",
            "postgresql://me:1/sesame@a/d",
            "postgresql://me:open@sesame@a/d",
            "postgresql://me:open?sesame@a/d",
            "postgresql://me:sesame",
            "postgresql://me:sesame%FF@a",
            "postgresql://me:sesame@/d",
            "postgresql://a?password=open&sesame",
            "postgresql://a?password=open&sesame=1",
            "postgresql://a?sslmode=sesame",
            "postgresql://a?sslmode=require&sslrootcert=system",
            "postgresql://a?sslcert=sesame",
            "postgresql://a?target_session_attrs=standby",
            "postgresql://a?connect_timeout=0",
            "postgresql://a,b,c?port=1,2",
        ] {
            assert!(!url.parse::<DatabaseUrl>().expect_err(url).contains("sesame"), "{url}");
        }
    }
}
