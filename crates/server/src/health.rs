//! Whether a model's thread can still work, for `/health` and for the requests that follow a failure.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;

use crate::error::{Error, Result};

/// The first lasting failure of one model, if it has had any. Clones share it.
#[derive(Clone, Default)]
pub struct Health(Arc<OnceLock<String>>);

impl Health {
    /// Records that the model's device is lost.
    pub fn lose(&self, cause: impl Display) {
        tracing::error!("{cause}; every request fails until the server is restarted");
        self.end(cause);
    }

    /// Records that the model can take no more requests.
    pub fn end(&self, cause: impl Display) {
        _ = self.0.set(cause.to_string());
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |failure| {
            Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, failure).with_code("device_lost"))
        })
    }
}
