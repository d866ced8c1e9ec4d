//! The way to the engine's thread and back.
//!
//! That thread hands all of a step's tokens to one task, which passes them on, so it wakes one
//! thread a step however many clients there are.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use quantmill_engine::worker::Host;
pub use quantmill_engine::worker::{Ranking, Token};
use quantmill_engine::{self as engine, Engine, Request, RequestId, Scheduler, SchedulerStats};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::{Error, Result};
use crate::health::Health;

type Client = UnboundedSender<Result<Token>>;
/// The tokens of one step.
type Deliveries = Vec<(Client, Result<Token>)>;

struct Status {
    stats: Mutex<SchedulerStats>,
    health: Health,
}

/// The handlers' side. The thread ends once this and all clones are gone.
#[derive(Clone)]
pub struct Worker {
    commands: engine::worker::Worker<Client>,
    status: Arc<Status>,
}

impl Worker {
    pub fn start(mut engine: Engine) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (outbox, mut steps) = unbounded_channel::<Deliveries>();
        tokio::spawn(async move {
            while let Some(deliveries) = steps.recv().await {
                deliveries.into_iter().for_each(|(client, token)| _ = client.send(token));
            }
        });
        let stats = Mutex::new(engine.scheduler().stats());
        let status = Arc::new(Status { stats, health: Health::default() });
        let outbox = Outbox { steps: outbox, status: status.clone() };
        let (commands, handle) = engine::worker::Worker::start(engine, outbox)?;
        Ok((Self { commands, status }, handle))
    }

    /// If the request is ranked, `top` is how many of the likeliest tokens are wanted.
    pub fn submit(&self, request: Request, top: Option<usize>) -> Tokens {
        let (client, tokens) = unbounded_channel();
        self.commands.submit(request, client, top);
        Tokens { worker: self.clone(), tokens }
    }

    pub fn stats(&self) -> SchedulerStats {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails once the device is lost.
    pub fn health(&self) -> Result<()> {
        self.status.health.check()
    }
}

/// The tokens of one request. Dropping it cancels the request, wherever that is.
pub struct Tokens {
    worker: Worker,
    tokens: UnboundedReceiver<Result<Token>>,
}

impl Tokens {
    pub async fn next(&mut self) -> Result<Token> {
        self.tokens.recv().await.unwrap_or_else(|| {
            self.worker.health()?;
            Err(Error::internal("the request is over"))
        })
    }

    pub fn guide(&self, request: RequestId, masks: Vec<Vec<u32>>) {
        self.worker.commands.guide(request, masks);
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        self.tokens.close();
        self.worker.commands.sweep();
    }
}

/// The thread's side.
struct Outbox {
    steps: UnboundedSender<Deliveries>,
    status: Arc<Status>,
}

impl Host for Outbox {
    type Client = Client;

    fn has_left(client: &Client) -> bool {
        client.is_closed()
    }

    fn deliver(&mut self, tokens: Vec<(Client, engine::Result<Token>)>, _: &mut Scheduler) {
        let tokens = tokens.into_iter().map(|(client, token)| (client, token.map_err(Error::from)));
        _ = self.steps.send(tokens.collect());
    }

    fn fail(&mut self, clients: Vec<Client>, error: engine::Error) {
        tracing::error!("{error}; the requests of that step have failed");
        let failures = clients.into_iter().map(|client| (client, Err(Error::internal(&error))));
        _ = self.steps.send(failures.collect());
    }

    fn lose(&mut self, error: engine::Error) {
        self.status.health.lose(error);
    }

    fn publish(&mut self, stats: SchedulerStats) {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}

/// Even after a panic, there is a failure to report before any client finds its channel closed.
impl Drop for Outbox {
    fn drop(&mut self) {
        self.status.health.end("the engine has stopped");
    }
}
