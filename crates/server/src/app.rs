//! The state that the handlers share, and the limits on how much work they accept.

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
use crate::model::ServedModel;
use crate::worker::Worker;

const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// How many requests are tokenised at once. Tokenising a body can take a hundred times its size in
/// memory.
pub const PREPARATION_THREADS: usize = 4;

pub struct App {
    pub settings: Settings,
    pub served: ServedModel,
    pub worker: Worker,
    pub metrics: Metrics,
    pub draining: AtomicBool,
    /// Whether only this machine can connect.
    pub loopback: bool,
    /// One permit for each choice that may be running or queued.
    slots: Arc<Semaphore>,
    pub slot_count: usize,
    preparation_permits: Arc<Semaphore>,
    /// When the server started, as a Unix time.
    pub started: u64,
}

impl App {
    pub fn new(
        settings: Settings,
        served: ServedModel,
        worker: Worker,
        running: usize,
        loopback: bool,
    ) -> Self {
        let slot_count = running.saturating_add(settings.queue).min(Semaphore::MAX_PERMITS);
        Self {
            settings,
            served,
            worker,
            metrics: Metrics::default(),
            draining: AtomicBool::new(false),
            loopback,
            slots: Arc::new(Semaphore::new(slot_count)),
            slot_count,
            preparation_permits: Arc::new(Semaphore::new(PREPARATION_THREADS)),
            started: unix_time(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.slots.available_permits() == self.slot_count
    }

    pub fn take_slots(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        self.slots.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!("the server has {} answers in hand; try again", self.slot_count);
            Error::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
        })
    }

    /// Reads a body, and runs `work` on it on a blocking thread so that other requests are not held
    /// up.
    pub async fn process_body<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(&ServedModel, &[u8]) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let late = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute");
        let body = tokio::time::timeout(BODY_TIMEOUT, read(body)).await.map_err(late)??;
        let turn = self.preparation_permits.clone().acquire_owned().await;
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
