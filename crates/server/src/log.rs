//! One line of log for each request, written when its last part has ended. No line quotes a prompt
//! or a completion.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use quantmill_text::reply::Finish;
use tracing::Level;

use crate::api::messages;
use crate::app::{App, random_id};
use crate::choice::Usage;
use crate::error::Error;

/// The length of a request's id, which is all letters and digits.
pub const ID_LENGTH: usize = 24;
/// OpenAI's clients read the first, and Anthropic's the second.
pub const ID_HEADERS: [&str; 2] = ["x-request-id", "request-id"];
/// The status that nginx logs if the client left before there was a response.
const CLIENT_LEFT: u16 = 499;
/// The most characters of a field that a client can influence.
const MAX_FIELD_CHARS: usize = 400;

/// What is known of a request. It is logged when it is dropped.
pub struct Record {
    pub id: String,
    pub arrival: Instant,
    route: String,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub struct Facts {
    status: Option<StatusCode>,
    pub model: Option<String>,
    /// The names of the fields and tools that had no effect.
    pub ignored: Vec<String>,
    pub usage: Option<Usage>,
    pub first_token: Option<Duration>,
    /// That of the choice that ended last.
    pub finish: Option<Finish>,
    /// Whether a stream has begun and not ended.
    pub is_streaming: bool,
    error: Option<Error>,
}

impl Record {
    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn fail(&self, error: &Error) {
        self.facts().error = Some(error.clone());
    }
}

/// Gives a request its [`Record`], and its response the id. Errors get their protocol's shape here,
/// whichever layer they come from.
pub async fn record(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let record = Arc::new(Record {
        id: random_id(ID_LENGTH),
        arrival: Instant::now(),
        route: format!("{} {}", request.method(), request.uri().path()),
        facts: Mutex::default(),
    });
    let is_anthropic = messages::is_spoken(request.uri(), request.headers());
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        record.fail(&error);
        let body = if is_anthropic { messages::error(&error, &record.id) } else { error.json() };
        *response.body_mut() = body.to_string().into();
        response.headers_mut().remove(axum::http::header::CONTENT_LENGTH);
    }
    if let Ok(id) = HeaderValue::from_str(&record.id) {
        ID_HEADERS.iter().for_each(|&name| _ = response.headers_mut().insert(name, id.clone()));
    }
    record.facts().status = Some(response.status());
    app.metrics.response(response.status());
    response
}

impl Drop for Record {
    fn drop(&mut self) {
        let Facts { status, model, ignored, usage, first_token, finish, is_streaming, error } =
            &*self.facts();
        let is_cut_off = status.is_none() || *is_streaming;
        let reason = error.as_ref().map(Error::reason);
        let reason = reason.or(is_cut_off.then_some("the connection closed before the end"));
        let ignored = ignored.join(",");
        // This is a macro because `tracing` needs each event's level as a constant.
        macro_rules! line {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    id = %self.id,
                    route = shortened(&self.route),
                    status = status.map_or(CLIENT_LEFT, |status| status.as_u16()),
                    model = model.as_deref(),
                    prompt_tokens = usage.map(|usage| usage.prompt_tokens),
                    cached_tokens = usage.map(|usage| usage.cached_tokens),
                    completion_tokens = usage.map(|usage| usage.completion_tokens),
                    first_token_ms = first_token.map(|time| time.as_millis()),
                    total_ms = self.arrival.elapsed().as_millis(),
                    finish = finish.map(tracing::field::debug),
                    ignored = (!ignored.is_empty()).then(|| shortened(&ignored)),
                    reason = reason.map(shortened),
                )
            };
        }
        match &*self.route {
            _ if error.is_some() => line!(Level::WARN),
            // Probes come every second or so.
            "GET /health" | "GET /metrics" => line!(Level::DEBUG),
            _ => line!(Level::INFO),
        }
    }
}

fn shortened(text: &str) -> &str {
    text.char_indices().nth(MAX_FIELD_CHARS).map_or(text, |(end, _)| &text[..end])
}
