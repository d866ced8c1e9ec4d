//! Access control: API keys, and the origins from which a browser may call the server.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use quantmill_engine::CacheScope;

use crate::app::App;
use crate::error::{Error, Result};

fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
}

/// Checks the API key, and gives the request the cache scope of its client: that of the key, or on
/// a server without keys that of the peer's address.
pub async fn authenticate(
    State(app): State<Arc<App>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let given = text(request.headers(), header::AUTHORIZATION).split_once(' ');
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let given = given.map_or("", |(_, key)| key.trim());
    let scope = match &app.settings.api_keys[..] {
        [] => CacheScope::default().child(peer.ip().to_string()),
        keys if keys.iter().any(|key| constant_time_eq(key, given)) => {
            CacheScope::default().child(given)
        }
        _ => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(Error::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"));
        }
    };
    request.extensions_mut().insert(scope);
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
    let response = match headers.get(header::ORIGIN).cloned() {
        Some(origin) if app.settings.origins.iter().any(|it| it == "*" || *it == origin) => {
            with_cors(origin, request, next).await
        }
        Some(_) if !is_own_page(headers, app.loopback) => {
            let origin = text(headers, header::ORIGIN);
            let message =
                format!("pages from {origin} may not call this server; see --allow-origin");
            Error::new(StatusCode::FORBIDDEN, message).into_response()
        }
        _ => next.run(request).await,
    };
    app.metrics.response(response.status());
    response
}

/// Whether the request comes from the server's own chat page. On loopback the host must be
/// `localhost` or an IP address, which defeats DNS rebinding.
fn is_own_page(headers: &HeaderMap, loopback: bool) -> bool {
    let host = text(headers, header::HOST);
    let is_local = |authority: Authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name == "localhost" || name.parse::<IpAddr>().is_ok()
    };
    text(headers, header::ORIGIN).split_once("://").is_some_and(|(_, origin)| origin == host)
        && (!loopback || host.parse().is_ok_and(is_local))
}

async fn with_cors(origin: HeaderValue, request: Request, next: Next) -> Response {
    let mut response = if request.method() == Method::OPTIONS {
        let asked = text(request.headers(), header::ACCESS_CONTROL_REQUEST_HEADERS);
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, asked),
        ];
        (StatusCode::NO_CONTENT, allowed).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    response
}
