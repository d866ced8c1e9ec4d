//! The engine's thread, and the way to it and back.
//!
//! After each step it hands all of that step's tokens to one task, which passes them on, so it wakes
//! one thread a step however many clients there are. It then reads its commands, while the device
//! is already running the next step.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use quantmill_engine::{Engine, Event, EventKind, Request, RequestId, SchedulerStats};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::{Error, Result};
use crate::health::Health;

/// A step waits at most 1/4 of its own duration for grammar masks that are being computed. A request
/// whose mask comes later sits that step out.
const MASK_WAIT_DIVISOR: u32 = 4;

/// One token of a request.
pub struct Token {
    pub event: Event,
    pub ranking: Option<Ranking>,
}

/// A token and then the likeliest ones, each with its log-probability.
pub type Ranking = Box<[(u32, f32)]>;

type Client = UnboundedSender<Result<Token>>;
/// The tokens of one step.
type Deliveries = Vec<(Client, Result<Token>)>;

enum Command {
    Submit(Box<Request>, Client, Option<usize>),
    Guide(RequestId, Vec<Vec<u32>>),
    /// Cancel the requests that nobody listens to.
    Sweep,
}

struct Status {
    stats: Mutex<SchedulerStats>,
    health: Health,
}

/// The handlers' side. The thread ends once this and all clones are gone.
#[derive(Clone)]
pub struct Worker {
    commands: mpsc::Sender<Command>,
    status: Arc<Status>,
}

impl Worker {
    pub fn start(mut engine: Engine) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (commands, inbox) = mpsc::channel();
        let (outbox, mut steps) = unbounded_channel::<Deliveries>();
        tokio::spawn(async move {
            while let Some(deliveries) = steps.recv().await {
                deliveries.into_iter().for_each(|(client, token)| _ = client.send(token));
            }
        });
        let stats = Mutex::new(engine.scheduler().stats());
        let status = Arc::new(Status { stats, health: Health::default() });
        let clients = HashMap::new();
        let mut thread = Thread { engine, inbox, outbox, clients, status: status.clone() };
        let handle = std::thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = thread.run() {
                thread.status.health.lose(error);
            }
        })?;
        Ok((Self { commands, status }, handle))
    }

    /// If the request is ranked, `top` is how many of the likeliest tokens are wanted.
    pub fn submit(&self, request: Request, top: Option<usize>) -> Tokens {
        let (client, tokens) = unbounded_channel();
        _ = self.commands.send(Command::Submit(Box::new(request), client, top));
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
        _ = self.worker.commands.send(Command::Guide(request, masks));
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        self.tokens.close();
        _ = self.worker.commands.send(Command::Sweep);
    }
}

struct Thread {
    engine: Engine,
    inbox: mpsc::Receiver<Command>,
    outbox: UnboundedSender<Deliveries>,
    /// Each with the `top` of its request.
    clients: HashMap<RequestId, (Client, Option<usize>)>,
    status: Arc<Status>,
}

impl Thread {
    /// Returns an error only if the device is lost.
    fn run(&mut self) -> quantmill_engine::Result<()> {
        let mut step_time = Duration::ZERO;
        loop {
            if self.engine.scheduler().is_stalled() {
                let Ok(command) = self.inbox.recv() else { return Ok(()) };
                self.handle(command);
            }
            let deadline = Instant::now() + step_time / MASK_WAIT_DIVISOR;
            while let Some(command) = self.next_command(deadline) {
                self.handle(command);
            }
            self.publish_stats();
            let start = Instant::now();
            let events = match self.engine.step() {
                Ok(events) => events.to_vec(),
                Err(error) => {
                    self.recover(error)?;
                    continue;
                }
            };
            if !self.engine.scheduler().is_stalled() {
                step_time = start.elapsed();
            }
            self.publish_stats();
            self.deliver(events);
        }
    }

    /// Fails the requests of the step that gave `error`, or returns it if the device is lost.
    fn recover(&mut self, error: quantmill_engine::Error) -> quantmill_engine::Result<()> {
        let failed = self.engine.failed_requests().to_vec();
        if self.engine.device_is_lost() {
            return Err(error);
        }
        tracing::error!("{error}; the requests of that step have failed");
        self.publish_stats();
        let clients = failed.iter().filter_map(|id| self.clients.remove(id));
        let deliveries = clients.map(|(client, _)| (client, Err(Error::internal(&error))));
        _ = self.outbox.send(deliveries.collect());
        Ok(())
    }

    fn next_command(&mut self, deadline: Instant) -> Option<Command> {
        if self.engine.scheduler().awaits_masks() {
            self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
        } else {
            self.inbox.try_recv().ok()
        }
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Submit(request, client, top) => match self.engine.submit(*request) {
                Ok(id) => _ = self.clients.insert(id, (client, top)),
                Err(error) => _ = client.send(Err(error.into())),
            },
            Command::Guide(id, masks) => self.engine.scheduler().guide(id, masks),
            Command::Sweep => {
                for (id, _) in self.clients.extract_if(|_, (client, _)| client.is_closed()) {
                    self.engine.scheduler().cancel(id);
                }
            }
        }
    }

    fn deliver(&mut self, events: Vec<Event>) {
        let mut deliveries = Vec::with_capacity(events.len());
        for event in events {
            let Some((client, top)) = self.clients.get(&event.request) else { continue };
            let token = if event.failed {
                Err(quantmill_engine::Error::NotFinite.into())
            } else {
                let top = top.filter(|_| event.kind != EventKind::Empty);
                let ranking = top.map(|top| self.engine.ranking(&event).take(1 + top).collect());
                Ok(Token { event, ranking })
            };
            deliveries.push((client.clone(), token));
        }
        if !deliveries.is_empty() {
            _ = self.outbox.send(deliveries);
        }
    }

    fn publish_stats(&mut self) {
        let stats = self.engine.scheduler().stats();
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}

/// Even after a panic, there is a failure to report before any client finds its channel closed.
impl Drop for Thread {
    fn drop(&mut self) {
        self.status.health.end("the engine has stopped");
    }
}
