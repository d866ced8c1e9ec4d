//! The routes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::api::{self, Exchange, Parsed, Parser, messages, retrieval, tokens};
use crate::app::{App, Phase, unix_time};
use crate::choice::Choice;
use crate::error::{Error, Result, json_response};
use crate::guard::{self, Client};
use crate::models::{Entry, Running};
use crate::respond::Responder;
use crate::{Kind, drawing, log, page, prepare, retrieve};

type Shared = State<Arc<App>>;
type Route = MethodRouter<Arc<App>>;

pub fn router(app: Arc<App>) -> Router {
    let unknown = async |status, method: Method, uri: Uri| {
        Error::new(status, format!("there is no route {method} {}", uri.path()))
    };
    Router::new()
        .route("/v1/chat/completions", generating(api::chat::parse))
        .route("/v1/completions", generating(api::completions::parse))
        .route("/v1/responses", generating(api::responses::parse))
        .route("/v1/responses/input_tokens", tokenizing(tokens::count_input))
        .route("/v1/responses/{id}", get(stored_response).delete(delete_response))
        .route("/v1/messages", generating(messages::parse))
        .route("/v1/messages/count_tokens", tokenizing(tokens::count_messages))
        .route("/v1/embeddings", encoding(Kind::Embedder, retrieval::embeddings))
        .route("/v1/rerank", encoding(Kind::Reranker, retrieval::rerank))
        .route(
            "/v1/images/generations",
            post(|State(app), Extension(client), body| drawing::generate(app, client, body)),
        )
        .route(
            "/v1/images/edits",
            post(|State(app), Extension(client), headers, body| {
                drawing::edit(app, client, headers, body)
            }),
        )
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/infill", generating(api::infill::parse))
        .route("/tokenize", tokenizing(tokens::tokenize))
        .route("/detokenize", tokenizing(tokens::detokenize))
        .route("/tokenizer_info", get(tokenizer_info))
        .route_layer(middleware::from_fn_with_state(app.clone(), guard::authenticate))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .merge(page::routes())
        .fallback(
            move |method, uri| async move { unknown(StatusCode::NOT_FOUND, method, uri).await },
        )
        .method_not_allowed_fallback(move |method, uri| async move {
            unknown(StatusCode::METHOD_NOT_ALLOWED, method, uri).await
        })
        .layer(middleware::from_fn_with_state(app.clone(), guard::check_origin))
        .layer(middleware::from_fn_with_state(app.clone(), log::record))
        .with_state(app)
}

fn generating(parser: Parser<Parsed>) -> Route {
    post(move |State(app), Extension(client), body| generate(app, client, body, parser))
}

fn encoding(kind: Kind, parser: retrieval::Parser) -> Route {
    post(move |State(app), Extension(client), body| {
        retrieve::respond(app, client, body, kind, parser)
    })
}

async fn generate(
    app: Arc<App>,
    client: Client,
    body: Body,
    parser: Parser<Parsed>,
) -> Result<Response> {
    let body = app.read_body_with_pictures(body).await?;
    let mut places = app.take_places(1, &client.connection)?;
    let (body, lease) = app.language_model(body).await?;
    lease.worker.health()?;
    let (shared, sender, served) = (app.clone(), client.clone(), lease.served.clone());
    let lease = Arc::new(lease);
    let work = move || {
        let (request, writer) = api::parse(&shared, &served, &sender, &body, parser)?;
        let (model, adaptation) = served.find(request.model.as_deref())?.clone();
        Ok((model, request.stream, writer, prepare::choices(&served, &request, adaptation)))
    };
    let (model, streams, writer, choices) = app.prepare(work).await?;

    let Client { record, connection, .. } = client;
    record.facts().model = Some(model.clone());
    let (sender, deltas) = mpsc::unbounded_channel();
    let unfinished = choices.as_ref().map_or(1, Vec::len);
    match choices {
        Err(error) if streams && writer.streams_refusal(&error) => _ = sender.send(Err(error)),
        Err(error) => return Err(error),
        Ok(choices) if choices.len() > app.place_count => {
            let problem = format!("this server has room for {} answers in all", app.place_count);
            return Err(Error::in_field("n", problem));
        }
        Ok(choices) => {
            places.extend(app.take_places(choices.len() - 1, &connection)?);
            for (index, (choice, place)) in choices.into_iter().zip(places).enumerate() {
                let choice = Choice::submit(
                    app.clone(),
                    lease.clone(),
                    record.clone(),
                    place,
                    index,
                    choice,
                );
                tokio::spawn(choice.run(sender.clone()));
            }
        }
    }
    let served = lease.served.clone();
    drop((sender, lease));
    let exchange = Exchange { app, served, id: record.id.clone(), model, created: unix_time() };
    let responder = Responder { exchange, writer, record, deltas, unfinished };
    if streams { Ok(responder.stream()) } else { responder.whole().await }
}

fn tokenizing(parser: Parser<Vec<u8>>) -> Route {
    post(async move |State(app): Shared, Extension(client): Extension<Client>, body: Body| {
        let body = app.read_body_with_pictures(body).await?;
        let (_place, shared) = (app.take_places(1, &client.connection)?, app.clone());
        let (body, served) =
            app.language_model(body).await.map(|(body, it)| (body, it.served.clone()))?;
        app.prepare(move || api::parse(&shared, &served, &client, &body, parser))
            .await
            .map(json_response)
    })
}

async fn tokenizer_info(State(app): Shared) -> Result<Response> {
    let model = app.models.lease(app.models.find(None, Kind::Language)?, Running::language).await?;
    Ok(json_response(tokens::tokenizer_info(&model.served).to_string()))
}

async fn stored_response(
    State(app): Shared,
    Extension(client): Extension<Client>,
    Path(id): Path<String>,
) -> Result<Response> {
    Ok(json_response(app.store.get(client.scope, &id)?.json.clone()))
}

async fn delete_response(
    State(app): Shared,
    Extension(client): Extension<Client>,
    Path(id): Path<String>,
) -> Result<Response> {
    app.store.remove(client.scope, &id)?;
    Ok(json_response(
        json!({ "id": id, "object": "response.deleted", "deleted": true }).to_string(),
    ))
}

async fn models(State(app): Shared, uri: Uri, headers: HeaderMap) -> Response {
    let names = Vec::from_iter(app.models.names().map(|(name, _)| name));
    let is_anthropic = messages::is_spoken(&uri, &headers);
    let describe = |(name, entry)| model_json(&app, name, entry, is_anthropic);
    let data = Value::from_iter(app.models.names().map(describe));
    let list = match is_anthropic {
        true => {
            json!({ "data": data, "has_more": false, "first_id": names[0], "last_id": names.last() })
        }
        false => json!({ "object": "list", "data": data }),
    };
    json_response(list.to_string())
}

async fn model(
    State(app): Shared,
    Path(name): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let entry = &app.models.entries[app.models.index_of(&name)?];
    Ok(json_response(
        model_json(&app, &name, entry, messages::is_spoken(&uri, &headers)).to_string(),
    ))
}

fn model_json(app: &App, name: &str, entry: &Entry, is_anthropic: bool) -> Value {
    let context = entry.context.load(Ordering::Relaxed);
    match is_anthropic {
        true => json!({
            "id": name,
            "type": "model",
            "display_name": name,
            // The epoch stands for a date of release that is not known.
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": context,
        }),
        false => json!({
            "id": name,
            "object": "model",
            "created": app.started,
            "owned_by": "quantmill",
            "max_model_len": context,
            "kind": format!("{:?}", entry.kind).to_lowercase(),
            "pictures": entry.reads_pictures.get(),
        }),
    }
}

async fn health(State(app): Shared) -> Result<Response> {
    app.models.health()?;
    match *app.phase.borrow() {
        Phase::Serving => Ok(json_response(r#"{"status":"ok"}"#)),
        _ => Err(Error::shutting_down()),
    }
}

async fn metrics(State(app): Shared) -> Result<Response> {
    let (name, stats) = app.models.stats();
    let text = app.metrics.text(name, stats, app.places_taken());
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
