//! The chat page's files, which are built into the binary.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, media type and text.
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/chat.css", "text/css; charset=utf-8", include_str!("chat.css")),
    ("/chat.js", SCRIPT, include_str!("chat.js")),
    ("/client.js", SCRIPT, include_str!("client.js")),
    ("/markdown.js", SCRIPT, include_str!("markdown.js")),
    ("/storage.js", SCRIPT, include_str!("storage.js")),
    ("/view.js", SCRIPT, include_str!("view.js")),
    ("/vendor/marked.umd.js", SCRIPT, include_str!("vendor/marked.umd.js")),
    ("/vendor/purify.min.js", SCRIPT, include_str!("vendor/purify.min.js")),
];

/// Whatever an answer holds, the browser runs no inline script and fetches nothing from elsewhere.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers =
            [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")];
        router.route(path, get((headers, text)))
    })
}
