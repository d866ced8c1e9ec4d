//! The way of a request to an embedder or a reranker.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;

use crate::api::retrieval::{Parser, Summary};
use crate::api::{self, Fields};
use crate::app::{App, Phase};
use crate::choice::Usage;
use crate::error::{Error, Result, json_response};
use crate::guard::Client;
use crate::models::Running;
use crate::offer::Kind;

pub async fn respond(
    app: Arc<App>,
    client: Client,
    body: Body,
    kind: Kind,
    parser: Parser,
) -> Result<Response> {
    let body = app.read_body(body).await?;
    let _place = app.take_places(1, &client.connection)?;
    tokio::select! {
        response = answer(&app, client, body, kind, parser) => response.map(json_response),
        () = app.reached(Phase::Overdue) => Err(Error::shutting_down()),
    }
}

async fn answer(
    app: &App,
    Client { record, .. }: Client,
    body: Vec<u8>,
    kind: Kind,
    parser: Parser,
) -> Result<Vec<u8>> {
    let (body, index) = app.choose_model(body, kind).await?;
    let model = app.models.entries[index].names[0].clone();
    record.facts().model = Some(model.clone());
    let encoder = app.models.lease(index, Running::encoder).await?;
    let (spec, shared) = (encoder.spec.clone(), record.clone());
    let parse = move || {
        let mut fields = Fields::of_body(&body)?;
        fields.take::<String>("model")?;
        let parsed = parser(&mut fields, &spec)?;
        api::judge_rest(&fields, Default::default(), &shared).map(|()| (parsed, spec))
    };
    let ((inputs, write), spec) = app.prepare(parse).await?;
    let tokens = inputs.iter().map(|input| input.tokens()).sum();
    let rows = encoder.rows(inputs).await?;
    drop(encoder);
    record.facts().usage = Some(Usage { prompt_tokens: tokens, ..Usage::default() });
    let summary = Summary { id: record.id.clone(), model, tokens };
    app.prepare(move || write(&spec, summary, rows)).await
}
