//! Why a request fails, in terms that every protocol can express.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Error>;

/// OpenAI's code for a prompt that does not fit.
pub const OVERFLOW: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
    /// How many bytes at the start of the message are sure not to quote the request's text.
    loggable: usize,
    /// The field of the request that is at fault.
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, loggable: message.len(), message, param: None, code: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn in_field(param: &str, problem: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::invalid(format_args!("`{param}`: {problem}")) }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
            .with_code("draining")
    }

    /// Agents shorten their history when they see this error, and they know it by its words. So it
    /// has Anthropic's phrase, and those of OpenAI's chat and Responses APIs.
    pub fn overflow(tokens: impl Display, context: usize) -> Self {
        Self::invalid(format_args!(
            "prompt is too long: {tokens} tokens > {context} maximum. The input exceeds the context \
             window. This model's maximum context length is {context} tokens."
        ))
        .with_code(OVERFLOW)
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Adds a detail that may quote the request's text. The client gets it, but the log does not.
    pub fn with_detail(self, detail: impl Display) -> Self {
        Self { message: format!("{}: {detail}", self.message), ..self }
    }

    /// The part of the message that may be logged.
    pub fn reason(&self) -> &str {
        &self.message[..self.loggable]
    }

    /// The error in OpenAI's shape, which llama.cpp has too.
    pub fn json(&self) -> Value {
        let Self { status, message, param, code, .. } = self;
        let kind = match *status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

impl From<quantmill_engine::Error> for Error {
    fn from(error: quantmill_engine::Error) -> Self {
        use quantmill_engine::Error::{PromptTooLong, Request, Tokenizer};
        match error {
            PromptTooLong { tokens, context } => Self::overflow(tokens, context),
            Request(_) => Self::invalid(error),
            Tokenizer(error) => error.into(),
            _ => Self::internal(error),
        }
    }
}

impl From<quantmill_text::Error> for Error {
    fn from(error: quantmill_text::Error) -> Self {
        use quantmill_text::Error::{Request, Thread, TooLong};
        match error {
            TooLong { at_least, limit } => Self::overflow(format!("at least {at_least}"), limit),
            Request { field, problem } => Self::in_field(&field, problem),
            Thread(_) => Self::internal(error),
            // What follows the colon comes from a template or a parser, which may quote its input.
            _ => match error.to_string().split_once(": ") {
                Some((reason, detail)) => Self::invalid(reason).with_detail(detail),
                None => Self::invalid(error),
            },
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal("the request's task failed").with_detail(error)
    }
}

/// The body is left to [`crate::log::record`], which knows the protocol.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, advice, axum::Extension(self), json_response("")).into_response()
    }
}

pub fn json_response(body: impl Into<axum::body::Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}
