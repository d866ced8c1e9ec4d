//! Access control: API keys, and the origins from which a browser may call the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::AsHeaderName;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use quantmill_engine::CacheScope;

use crate::app::App;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::log::Record;

/// The schemes of pages within desktop apps, which no web site can have.
const APP_SCHEMES: [&str; 4] = ["app", "tauri", "vscode-file", "vscode-webview"];

/// A request whose key has been checked.
#[derive(Clone)]
pub struct Client {
    /// That of its key or, on a server without keys, that of its address. It separates clients in
    /// the prefix cache and in the store of responses.
    pub scope: CacheScope,
    pub connection: Arc<Connection>,
    pub record: Arc<Record>,
}

fn text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
}

/// Checks the API key, in OpenAI's header or in Anthropic's, and gives the request its [`Client`].
pub async fn authenticate(
    State(app): State<Arc<App>>,
    Extension(connection): Extension<Arc<Connection>>,
    Extension(record): Extension<Arc<Record>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let bearer = text(request.headers(), header::AUTHORIZATION).split_once(' ');
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let given = [bearer.map_or("", |(_, key)| key.trim()), text(request.headers(), "x-api-key")];
    let keys = &app.settings.api_keys;
    let scope = match given.iter().find(|it| keys.iter().any(|key| constant_time_eq(key, it))) {
        Some(key) => CacheScope::default().child(key),
        None if keys.is_empty() => CacheScope::default().child(connection.peer.to_string()),
        None => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` \
                           or as `x-api-key: KEY`";
            return Err(Error::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"));
        }
    };
    request.extensions_mut().insert(Client { scope, connection, record });
    Ok(next.run(request).await)
}

/// Compares in a time that does not depend on where the first difference is.
fn constant_time_eq(key: &str, given: &str) -> bool {
    let differences = key.bytes().zip(given.bytes()).map(|(a, b)| std::hint::black_box(a ^ b));
    differences.fold(0, |all, bits| all | bits) == 0 && key.len() == given.len()
}

/// Rejects cross-origin requests that are not allowed. CORS alone would still run them, and only
/// hide the response.
pub async fn check_origin(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let Some(value) = headers.get(header::ORIGIN).cloned() else { return next.run(request).await };
    let origin = text(headers, header::ORIGIN);
    if is_own_page(origin, text(headers, header::HOST), app.loopback) {
        next.run(request).await
    } else if app.settings.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
        || app.loopback && is_on_this_computer(origin)
    {
        with_cors(value, request, next).await
    } else {
        let message = format!("pages from {origin} may not call this server; see --allow-origin");
        Error::new(StatusCode::FORBIDDEN, message).into_response()
    }
}

fn host_name(authority: &str) -> Option<String> {
    Some(authority.parse::<Authority>().ok()?.host().trim_matches(['[', ']']).into())
}

/// Whether the request comes from the server's own chat page. On loopback the host must be
/// `localhost` or an IP address, which defeats DNS rebinding.
fn is_own_page(origin: &str, host: &str, loopback: bool) -> bool {
    let is_fixed = |name: String| name == "localhost" || name.parse::<IpAddr>().is_ok();
    origin.split_once("://").is_some_and(|(_, origin)| origin == host)
        && (!loopback || host_name(host).is_some_and(is_fixed))
}

/// Whether a page belongs to a desktop app, or is served from loopback. Browsers never look a name
/// under `localhost` up. The origin `null` does not count, since any site can make one.
fn is_on_this_computer(origin: &str) -> bool {
    let is_loopback = |name: String| {
        name.rsplit('.').next() == Some("localhost")
            || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    };
    origin.split_once("://").is_some_and(|(scheme, authority)| match scheme {
        "http" | "https" => host_name(authority).is_some_and(is_loopback),
        _ => APP_SCHEMES.contains(&scheme),
    })
}

async fn with_cors(origin: HeaderValue, request: Request, next: Next) -> Response {
    let mut response = if request.method() == Method::OPTIONS {
        let asked = text(request.headers(), header::ACCESS_CONTROL_REQUEST_HEADERS);
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, asked),
        ];
        (StatusCode::NO_CONTENT, allowed).into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    response
}
