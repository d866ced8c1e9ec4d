//! The state that the handlers share, and the limits on how much work they accept.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::Settings;
use crate::api::responses::Store;
use crate::api::{Fields, is_hosted};
use crate::connection::{Busy, Connection};
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::models::{Language, Lease, Models, Running};
use crate::offer::Kind;
use crate::pictures::bytes_beside_pictures;

/// The size limit of a body without its pictures, and with them.
pub const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_BODY_BYTES_WITH_PICTURES: usize = 64 << 20;
/// One permit for each body that is being read past [`MAX_BODY_BYTES`].
static LARGE_BODIES: Semaphore = Semaphore::const_new(16);
/// How many requests are tokenised at once. Tokenising a text can take a hundred times its size in
/// memory.
pub const PREPARATION_THREADS: usize = 4;

/// How far the server is from shutting down.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Serving,
    /// `/health` fails, but requests are still accepted.
    Draining,
    /// The port is closed, and the requests that were accepted go on.
    Closed,
    /// The deadline has passed, and they fail.
    Overdue,
}

pub struct App {
    pub settings: Settings,
    pub models: Arc<Models>,
    pub metrics: Metrics,
    pub store: Store,
    pub phase: watch::Sender<Phase>,
    /// Whether only this machine can connect.
    pub loopback: bool,
    /// One permit for each choice that may be running or queued.
    places: Arc<Semaphore>,
    pub place_count: usize,
    preparation_permits: Arc<Semaphore>,
    /// When the server started, as a Unix time.
    pub started: u64,
}

/// The right of one choice to run or to wait. It is held only while the server has work to do for
/// it, and never while it waits for the client to send or to read.
pub struct Place {
    _permit: OwnedSemaphorePermit,
    _busy: Busy,
}

impl App {
    pub fn new(settings: Settings, models: Models, running: usize, loopback: bool) -> Self {
        let place_count = running.saturating_add(settings.queue).min(Semaphore::MAX_PERMITS);
        Self {
            store: Store::new(settings.store_bytes),
            settings,
            models: Arc::new(models),
            metrics: Metrics::default(),
            phase: watch::Sender::new(Phase::Serving),
            loopback,
            places: Arc::new(Semaphore::new(place_count)),
            place_count,
            preparation_permits: Arc::new(Semaphore::new(PREPARATION_THREADS)),
            started: unix_time(),
        }
    }

    /// Waits until the server has come to this phase.
    pub async fn reached(&self, phase: Phase) {
        _ = self.phase.subscribe().wait_for(|&now| now >= phase).await;
    }

    pub fn places_taken(&self) -> usize {
        self.place_count - self.places.available_permits()
    }

    /// Takes all of these places, or none.
    pub fn take_places(&self, count: usize, connection: &Arc<Connection>) -> Result<Vec<Place>> {
        let mut permits =
            self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
                let message =
                    format!("the server has {} answers in hand; try again", self.places_taken());
                Error::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
            })?;
        let place = || Some(Place { _permit: permits.split(1)?, _busy: connection.busy() });
        Ok(std::iter::from_fn(place).collect())
    }

    pub async fn read_body(&self, body: Body) -> Result<Vec<u8>> {
        self.in_time(read(body, MAX_BODY_BYTES)).await
    }

    /// The same for a route that takes pictures.
    pub async fn read_body_with_pictures(&self, body: Body) -> Result<Vec<u8>> {
        self.in_time(read(body, MAX_BODY_BYTES_WITH_PICTURES)).await
    }

    /// Gives a client only so long to send a body.
    pub async fn in_time<T>(&self, reading: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.settings.client_timeout;
        tokio::time::timeout(limit, reading).await.map_err(|_| {
            Error::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {limit:?}"))
        })?
    }

    /// Gives the body back, with the index of the model of this kind that it asks for.
    pub async fn choose_model(&self, body: Vec<u8>, kind: Kind) -> Result<(Vec<u8>, usize)> {
        let models = self.models.clone();
        self.prepare(move || {
            let name = Fields::of_body(&body)?.take::<String>("model")?;
            // The language model's parser decides whether its protocol accepts such a name.
            let is_stand_in = |name: &str| {
                kind == Kind::Language && is_hosted(name) && models.index_of(name).is_err()
            };
            let index = models.find(name.as_deref().filter(|name| !is_stand_in(name)), kind)?;
            Ok((body, index))
        })
        .await
    }

    /// The same with the language model itself, once that is in memory.
    pub async fn language_model(&self, body: Vec<u8>) -> Result<(Vec<u8>, Lease<Language>)> {
        let (body, index) = self.choose_model(body, Kind::Language).await?;
        Ok((body, self.models.lease(index, Running::language).await?))
    }

    /// Runs `work` on a blocking thread, so that other requests are not held up.
    pub async fn prepare<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.preparation_permits.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || (work(), turn).0).await?
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

/// Refuses more bytes than a body may have beside its pictures.
pub fn check_body_size(bytes: usize) -> Result<()> {
    check_size(bytes, MAX_BODY_BYTES)
}

fn check_size(bytes: usize, limit: usize) -> Result<()> {
    let message = || format!("the body is above the limit of {limit} bytes");
    if bytes <= limit { Ok(()) } else { Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message())) }
}

/// Only pictures may take a body past [`MAX_BODY_BYTES`], since other JSON takes many times its size
/// once it is parsed.
async fn read(body: Body, limit: usize) -> Result<Vec<u8>> {
    let (mut pieces, mut bytes, mut permit) = (body.into_data_stream(), vec![], None);
    while let Some(piece) = pieces.next().await {
        bytes.extend_from_slice(&piece.map_err(Error::invalid)?);
        check_size(bytes.len(), limit)?;
        if bytes.len() > MAX_BODY_BYTES && permit.is_none() {
            check_body_size(bytes_beside_pictures(&bytes))?;
            permit = Some(LARGE_BODIES.acquire().await);
        }
    }
    if permit.is_none() {
        return Ok(bytes);
    }
    let check = move || check_body_size(bytes_beside_pictures(&bytes)).map(|()| bytes);
    tokio::task::spawn_blocking(check).await?
}
