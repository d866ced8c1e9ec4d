//! The routes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};
use quantmill_engine::CacheScope;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::app::App;
use crate::choice::Choice;
use crate::error::{Error, Result, json_response};
use crate::guard;
use crate::model::ServedModel;
use crate::request::{self, Endpoint, Prepared};
use crate::response::Responder;

type Shared = State<Arc<App>>;

pub fn router(app: Arc<App>) -> Router {
    let unknown = async |status, method: Method, uri: Uri| {
        Error::new(status, format!("there is no route {method} {}", uri.path()))
    };
    Router::new()
        .route("/v1/chat/completions", completions(Endpoint::Chat))
        .route("/v1/completions", completions(Endpoint::Completion))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokenize))
        .route_layer(middleware::from_fn_with_state(app.clone(), guard::authenticate))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/", page("text/html; charset=utf-8", include_str!("page/index.html")))
        .route("/chat.css", page("text/css; charset=utf-8", include_str!("page/chat.css")))
        .route("/chat.js", page("text/javascript; charset=utf-8", include_str!("page/chat.js")))
        .fallback(
            move |method, uri| async move { unknown(StatusCode::NOT_FOUND, method, uri).await },
        )
        .method_not_allowed_fallback(move |method, uri| async move {
            unknown(StatusCode::METHOD_NOT_ALLOWED, method, uri).await
        })
        .layer(middleware::from_fn_with_state(app.clone(), guard::check_origin))
        .with_state(app)
}

fn completions(endpoint: Endpoint) -> MethodRouter<Arc<App>> {
    post(move |app, Extension(client), body| complete(app, endpoint, client, body))
}

async fn complete(
    State(app): Shared,
    endpoint: Endpoint,
    client: CacheScope,
    body: Body,
) -> Result<Response> {
    let arrival = Instant::now();
    app.worker.health()?;
    let mut slots = app.take_slots(1)?;
    let prepare =
        move |served: &ServedModel, body: &[u8]| request::prepare(served, endpoint, client, body);
    let Prepared { choices, options } = app.process_body(body, prepare).await?;
    if choices.len() > app.slot_count {
        let problem = format!("this server has room for {} answers in all", app.slot_count);
        return Err(Error::in_field("n", problem));
    }
    slots.merge(app.take_slots(choices.len() - 1)?);
    let (sender, deltas) = mpsc::unbounded_channel();
    for (index, choice) in choices.into_iter().enumerate() {
        let choice = Choice::submit(app.clone(), index, choice);
        tokio::spawn(choice.run(arrival, sender.clone()));
    }
    drop(sender);
    Responder::new(app, options, deltas, slots).respond().await
}

async fn tokenize(State(app): Shared, body: Body) -> Result<Response> {
    let _slot = app.take_slots(1)?;
    let work =
        |served: &ServedModel, body: &[u8]| Ok(json_response(&request::tokenize(served, body)?));
    app.process_body(body, work).await
}

async fn models(State(app): Shared) -> Response {
    let data = app.served.names.iter().map(|(name, _)| model_json(&app, name));
    json_response(&json!({ "object": "list", "data": Value::from_iter(data) }))
}

async fn model(State(app): Shared, Path(name): Path<String>) -> Result<Response> {
    Ok(json_response(&model_json(&app, &app.served.find(Some(&name))?.0)))
}

fn model_json(app: &App, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "quantmill",
        "max_model_len": app.served.context,
    })
}

async fn health(State(app): Shared) -> Result<Response> {
    app.worker.health()?;
    if app.draining.load(Ordering::Relaxed) {
        let error = Error::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down");
        return Err(error.with_code("draining"));
    }
    Ok(json_response(&json!({ "status": "ok" })))
}

async fn metrics(State(app): Shared) -> Result<Response> {
    let text = app.metrics.text(&app.served.find(None)?.0, app.worker.stats());
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

fn page(kind: &'static str, text: &'static str) -> MethodRouter<Arc<App>> {
    let policy = "default-src 'self'; img-src data:; frame-ancestors 'none'";
    let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, policy)];
    get((headers, text))
}
