//! What the handlers share, and the bounds on how much they take on.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Settings;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::model::Served;
use crate::worker::Worker;

const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIME: Duration = Duration::from_secs(60);
/// Requests that are tokenised at once. A body can take a hundred times its size while it is.
pub const PREPARERS: usize = 4;

pub struct App {
    pub settings: Settings,
    pub served: Served,
    pub worker: Worker,
    pub metrics: Metrics,
    pub draining: AtomicBool,
    /// Whether only this machine can connect.
    pub loopback: bool,
    /// One for each choice that may run or wait.
    places: Arc<Semaphore>,
    pub place_count: usize,
    preparers: Arc<Semaphore>,
    /// As a Unix time.
    pub started: u64,
}

impl App {
    pub fn new(
        settings: Settings,
        served: Served,
        worker: Worker,
        running: usize,
        loopback: bool,
    ) -> Self {
        let place_count = running.saturating_add(settings.queue).min(Semaphore::MAX_PERMITS);
        Self {
            settings,
            served,
            worker,
            metrics: Metrics::default(),
            draining: AtomicBool::new(false),
            loopback,
            places: Arc::new(Semaphore::new(place_count)),
            place_count,
            preparers: Arc::new(Semaphore::new(PREPARERS)),
            started: unix_time(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.places.available_permits() == self.place_count
    }

    pub fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!("the server has {} answers in hand; try again", self.place_count);
            Error::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
        })
    }

    /// Reads a body, and works on it where that holds up no other request.
    pub async fn digest<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(&Served, &[u8]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let late = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute");
        let body = tokio::time::timeout(BODY_TIME, read(body)).await.map_err(late)??;
        let turn = self.preparers.clone().acquire_owned().await;
        let app = self.clone();
        tokio::task::spawn_blocking(move || (work(&app.served, &body), turn).0).await?
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

async fn read(body: Body) -> Result<Vec<u8>> {
    let (mut pieces, mut bytes) = (body.into_data_stream(), vec![]);
    while let Some(piece) = pieces.next().await {
        bytes.extend_from_slice(&piece.map_err(Error::invalid)?);
        if bytes.len() > MAX_BODY_BYTES {
            let message = format!("the body is above the limit of {MAX_BODY_BYTES} bytes");
            return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
    }
    Ok(bytes)
}
