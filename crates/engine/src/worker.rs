//! Runs an engine on a thread of its own, for requests from any other.
//!
//! After each step the thread gives that step's tokens to its [`Host`], and then reads its commands,
//! while the device is already running the next step.

use std::collections::HashMap;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::{
    Engine, Error, Event, EventKind, Request, RequestId, Result, Scheduler, SchedulerStats,
};

/// A step waits at most 1/4 of its own duration for grammar masks that are being computed. A request
/// whose mask comes later sits that step out.
const MASK_WAIT_DIVISOR: u32 = 4;

/// One token of a request.
pub struct Token {
    /// What the scheduler says of it.
    pub event: Event,
    /// It is there if the request is ranked.
    pub ranking: Option<Ranking>,
}

/// A token and then the likeliest ones, each with its log-probability.
pub type Ranking = Box<[(u32, f32)]>;

/// What takes the results on the engine's thread: the server's or the library's. It must not block.
pub trait Host: Send + 'static {
    /// Where the tokens of one request go.
    type Client: Clone + Send + 'static;

    /// Whether nobody listens any more, so that [`Worker::sweep`] may cancel the request.
    fn has_left(client: &Self::Client) -> bool;

    /// Takes the tokens of a step, or a refusal. An error ends its request.
    fn deliver(&mut self, tokens: Vec<(Self::Client, Result<Token>)>, scheduler: &mut Scheduler);

    /// Takes the error of a step, which has ended these requests. Others go on.
    fn fail(&mut self, clients: Vec<Self::Client>, error: Error);

    /// Takes the error with which the device was lost. The thread then ends.
    fn lose(&mut self, error: Error);

    /// Is told the scheduler's figures before and after each step.
    fn publish(&mut self, _stats: SchedulerStats) {}
}

enum Command<C> {
    Submit(Box<Request>, C, Option<usize>),
    Guide(RequestId, Vec<Vec<u32>>),
    Sweep,
}

/// The callers' side. The thread ends once this and all clones are gone.
#[derive(Clone)]
pub struct Worker<C>(mpsc::Sender<Command<C>>);

impl<C: Send + 'static> Worker<C> {
    /// Starts the thread.
    pub fn start(
        engine: Engine,
        host: impl Host<Client = C>,
    ) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (commands, inbox) = mpsc::channel();
        let mut thread = Thread { host, engine, inbox, clients: HashMap::new() };
        let handle = std::thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = thread.run() {
                thread.host.lose(error);
            }
        })?;
        Ok((Self(commands), handle))
    }

    /// If the request is ranked, `top` is how many of the likeliest tokens are wanted.
    pub fn submit(&self, request: Request, client: C, top: Option<usize>) {
        _ = self.0.send(Command::Submit(Box::new(request), client, top));
    }

    /// See [`Scheduler::guide`].
    pub fn guide(&self, request: RequestId, masks: Vec<Vec<u32>>) {
        _ = self.0.send(Command::Guide(request, masks));
    }

    /// Cancels the requests whose clients have left.
    pub fn sweep(&self) {
        _ = self.0.send(Command::Sweep);
    }
}

struct Thread<H: Host> {
    /// It comes first, so that it is dropped before any client.
    host: H,
    engine: Engine,
    inbox: mpsc::Receiver<Command<H::Client>>,
    /// Each with the `top` of its request.
    clients: HashMap<RequestId, (H::Client, Option<usize>)>,
}

impl<H: Host> Thread<H> {
    /// Returns an error only if the device is lost.
    fn run(&mut self) -> Result<()> {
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
    fn recover(&mut self, error: Error) -> Result<()> {
        let failed = self.engine.failed_requests().to_vec();
        if self.engine.device_is_lost() {
            return Err(error);
        }
        self.publish_stats();
        let clients = failed.iter().filter_map(|id| self.clients.remove(id));
        self.host.fail(clients.map(|(client, _)| client).collect(), error);
        Ok(())
    }

    fn next_command(&mut self, deadline: Instant) -> Option<Command<H::Client>> {
        if self.engine.scheduler().awaits_masks() {
            self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
        } else {
            self.inbox.try_recv().ok()
        }
    }

    fn handle(&mut self, command: Command<H::Client>) {
        match command {
            Command::Submit(request, client, top) => match self.engine.submit(*request) {
                Ok(id) => _ = self.clients.insert(id, (client, top)),
                Err(error) => {
                    self.host.deliver(vec![(client, Err(error))], self.engine.scheduler())
                }
            },
            Command::Guide(id, masks) => self.engine.scheduler().guide(id, masks),
            Command::Sweep => {
                for (id, _) in self.clients.extract_if(|_, (client, _)| H::has_left(client)) {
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
                Err(Error::NotFinite)
            } else {
                let top = top.filter(|_| event.kind != EventKind::Empty);
                let ranking = top.map(|top| self.engine.ranking(&event).take(1 + top).collect());
                Ok(Token { event, ranking })
            };
            deliveries.push((client.clone(), token));
        }
        if !deliveries.is_empty() {
            self.host.deliver(deliveries, self.engine.scheduler());
        }
    }

    fn publish_stats(&mut self) {
        self.host.publish(self.engine.scheduler().stats());
    }
}
