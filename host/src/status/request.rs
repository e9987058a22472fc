//! One HTTP request, and its answer.

use std::borrow::Cow;
use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hikyaku_core::log::{Escaped, Level};
use hikyaku_core::status::Role;
use http::{StatusCode, Uri};

use super::access::{AccessControl, Credentials, User};
use super::json::{self, Query};
use super::monitor::Monitor;
use super::search::Search;
use super::server::Connection;
use super::stream::BlockingStream;
use super::{health, host, metrics};
use crate::log::Logger;
use crate::transport::Flow;

/// The time for the TLS handshake and the request together.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;

const TEXT: &str = "text/plain; charset=utf-8";
const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];
const COMMON_HEADERS: &str = "Connection: close\r\n\
    Cache-Control: no-store\r\n\
    X-Content-Type-Options: nosniff\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n";

struct Request {
    method: String,
    uri: Uri,
    credentials: Option<Credentials>,
}

struct Response {
    code: StatusCode,
    content_type: &'static str,
    body: Cow<'static, str>,
}

/// An error is the response that refuses the request.
type OrRefusal<T> = Result<T, Response>;

impl Response {
    fn ok(content_type: &'static str, body: impl Into<Cow<'static, str>>) -> Self {
        Self { code: StatusCode::OK, content_type, body: body.into() }
    }

    fn encode(&self, has_body: bool) -> String {
        let Self { code, content_type, body } = self;
        let advice = match *code {
            StatusCode::UNAUTHORIZED => "WWW-Authenticate: Basic realm=\"Hikyaku\", charset=\"UTF-8\"\r\n",
            StatusCode::METHOD_NOT_ALLOWED => "Allow: GET, HEAD\r\n",
            _ => "",
        };
        let (length, body) = (body.len(), if has_body { body } else { "" });
        format!(
            "HTTP/1.1 {code}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\
             {COMMON_HEADERS}{advice}\r\n{body}"
        )
    }
}

fn refusal(code: StatusCode, cause: &str) -> Response {
    Response { code, content_type: TEXT, body: format!("{cause}\n").into() }
}

pub(super) fn respond(connection: &Connection, monitor: &Monitor, logger: &Logger) {
    let Connection { socket, address, access, .. } = connection;
    let mut stream = BlockingStream::new(socket, access.acceptor.accept(), REQUEST_TIMEOUT);
    let log = |cause: &str| logger.log(Level::Notice, &format!("HTTP client {address} refused: {cause}."));
    let answer = match read_request(&mut stream, access) {
        Ok(Ok(request)) => {
            let credentials = request.credentials.as_ref();
            let user = access.authenticate(stream.identity(), credentials, || connection.is_closed());
            connection.is_authenticated.store(user.is_some(), Ordering::Relaxed);
            if let (None, Some(Credentials(name, _)), false) = (&user, credentials, connection.is_closed()) {
                log(&format!("user '{}' is not authorised", Escaped(name)));
            }
            let response = user.ok_or_else(must_log_in).and_then(|it| route(&request, &it, access, monitor));
            response.unwrap_or_else(|refusal| refusal).encode(request.method != "HEAD")
        }
        Ok(Err(response)) => response.encode(true),
        Err(error) => {
            if error.kind() == io::ErrorKind::InvalidData {
                log(&error.to_string());
            }
            String::new()
        }
    };
    stream.set_timeout(RESPONSE_TIMEOUT);
    // Nothing can be done for a client that has gone.
    stream.send(answer.as_bytes()).and_then(|()| stream.close()).ok();
}

fn read_request(stream: &mut BlockingStream<'_>, access: &AccessControl) -> io::Result<OrRefusal<Request>> {
    let too_large = || refusal(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "The request is too large.");
    let malformed = || refusal(StatusCode::BAD_REQUEST, "This port speaks HTTP/1.1.");
    loop {
        let flow = stream.receive()?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        return Ok(match head.parse(&stream.received[..stream.received.len().min(MAX_REQUEST_BYTES)]) {
            Ok(httparse::Status::Complete(_)) => {
                check_host(&head, access).and_then(|()| parse_head(&head).ok_or_else(malformed))
            }
            Ok(_) if stream.received.len() >= MAX_REQUEST_BYTES => Err(too_large()),
            Ok(_) if flow == Flow::Ended => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => continue,
            Err(httparse::Error::TooManyHeaders) => Err(too_large()),
            Err(_) => Err(malformed()),
        });
    }
}

fn check_host(head: &httparse::Request<'_, '_>, access: &AccessControl) -> OrRefusal<()> {
    let mut hosts = head.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("Host"));
    if access.local_name.as_ref().is_none_or(|name| hosts.all(|host| host::is_local(host.value, name))) {
        return Ok(());
    }
    let advice =
        "This listener answers only to localhost or an IP address. Have a proxy send `Host: localhost`.";
    Err(refusal(StatusCode::FORBIDDEN, advice))
}

fn parse_head(head: &httparse::Request<'_, '_>) -> Option<Request> {
    let header = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("Authorization"));
    let credentials = header.and_then(|header| Credentials::parse(header.value));
    Some(Request { method: head.method?.into(), uri: head.path?.parse().ok()?, credentials })
}

fn must_log_in() -> Response {
    refusal(StatusCode::UNAUTHORIZED, "This listener needs a user name and password from its password_file.")
}

fn route(request: &Request, user: &User, access: &AccessControl, monitor: &Monitor) -> OrRefusal<Response> {
    if !matches!(&*request.method, "GET" | "HEAD") {
        return Err(refusal(StatusCode::METHOD_NOT_ALLOWED, "Nothing can be changed here."));
    }
    let unavailable = |cause| refusal(StatusCode::SERVICE_UNAVAILABLE, cause);
    let snapshot = |search: Option<&Search>| {
        let mut snapshot =
            monitor.snapshot(search).ok_or_else(|| unavailable("The broker does not answer."))?;
        if user.may_see_totals(&snapshot.status) {
            user.filter(&mut snapshot);
            Ok(snapshot)
        } else if user.name.is_none() && access.rules.checks_passwords {
            // A browser prompts for a login after 401, but not after 403.
            Err(must_log_in())
        } else {
            Err(refusal(StatusCode::FORBIDDEN, "The ACL does not let you read $SYS/broker/#."))
        }
    };
    match request.uri.path() {
        "/api/status" => {
            let query = Query::parse(request.uri.query().unwrap_or_default())
                .map_err(|cause| refusal(StatusCode::BAD_REQUEST, cause))?;
            let snapshot = snapshot(Some(&query.find))?;
            Ok(Response::ok("application/json", json::render(&snapshot, &query, monitor)))
        }
        "/metrics" => Ok(Response::ok(metrics::CONTENT_TYPE, metrics::render(&snapshot(None)?))),
        "/health" => {
            let word = health(&snapshot(None)?.status).map_err(unavailable)?;
            Ok(Response::ok(TEXT, format!("{word}\n")))
        }
        "/ready" => match snapshot(None)?.status.role {
            Role::Active => Ok(Response::ok(TEXT, "ok\n")),
            Role::Standby | Role::Disconnected => Err(unavailable("This hub is a standby.")),
        },
        path => {
            let not_found =
                || refusal(StatusCode::NOT_FOUND, "Try /, /api/status, /metrics, /health or /ready.");
            let (_, content_type, body) =
                FILES.iter().find(|(name, ..)| *name == path).ok_or_else(not_found)?;
            snapshot(None).map(|_| Response::ok(content_type, *body))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use hikyaku_core::store::Health;
    use hikyaku_core::{Config, Instant, Recovery, Verdict};

    use super::*;
    use crate::config::Listener;
    use crate::transport::Acceptor;

    fn health(monitor: Monitor) -> (u16, Cow<'static, str>) {
        let (config, acceptor) = (Config::default(), Acceptor::new(&Listener::local(0), None).unwrap());
        let access =
            AccessControl::new(&config, config.listeners[0].id, acceptor, Arc::new(|_| Verdict::Rejected));
        let request = Request { method: "GET".into(), uri: Uri::from_static("/health"), credentials: None };
        let (Ok(response) | Err(response)) =
            route(&request, &access.authenticate(None, None, || false).unwrap(), &access, &monitor);
        (response.code.as_u16(), response.body)
    }

    #[test]
    fn health_fails_with_the_store_and_with_the_broker() {
        let broker = |health| Recovery::new(Config::default(), 1, Instant::default(), health).finish();
        let with_store = |writable| {
            Monitor::new(
                move |inspect| inspect(&mut broker(Health { room: 1 << 30, writable })),
                Arc::default(),
            )
        };
        assert_eq!(health(with_store(true)), (200, "ok\n".into()));
        assert_eq!(health(with_store(false)), (503, "The store cannot be written.\n".into()));
        assert_eq!(health(Monitor::new(drop, Arc::default())), (503, "The broker does not answer.\n".into()));
    }
}
