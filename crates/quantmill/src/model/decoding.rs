//! A model's thread, which runs its engine and decodes each request's tokens.
//!
//! Stop strings and grammars are followed there, and not by whoever reads the answer. An answer that
//! nobody is reading yet therefore still ends, and frees its place for others.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use quantmill_engine::worker::{Host, Token, Worker};
use quantmill_engine::{
    self as engine, Adaptation, Engine, EventKind, GenerationConfig, PreparedPrompt, Request,
    RequestKind, Scheduler,
};
use quantmill_text::Tokenizer;
use quantmill_text::reply::{Guide, ReplyDecoder, ReplyEvent};

use crate::{Answer, Error, ErrorKind, Result};

/// One token of an answer, and what it adds.
pub struct Update {
    pub token: Token,
    pub events: Vec<ReplyEvent>,
    /// The time since the token before, or else since the request.
    pub time: Duration,
}

/// The handle of the thread. Dropping it waits for the thread, and so frees the device's memory.
pub struct EngineThread {
    worker: Worker<Client>,
    /// The error with which the device was lost.
    loss: Arc<OnceLock<Error>>,
    context: usize,
    vocabulary: usize,
    /// It comes after the worker, whose end is what ends the thread.
    _joined: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

/// The reader's side of one request. Dropping it cancels the request.
pub struct Updates {
    receiver: Receiver<Result<Update>>,
    has_left: Arc<AtomicBool>,
    thread: Arc<EngineThread>,
}

/// The thread's side of one request. Only that thread locks it.
type Client = Arc<Mutex<Decoding>>;

struct Decoding {
    sender: Sender<Result<Update>>,
    has_left: Arc<AtomicBool>,
    decoder: ReplyDecoder,
    guide: Option<Guide>,
    /// When the last token came, or else the request.
    last: Instant,
    is_over: bool,
}

struct Decoders {
    tokenizer: Arc<Tokenizer>,
    loss: Arc<OnceLock<Error>>,
}

impl EngineThread {
    /// Moves the engine to a new thread.
    pub fn start(engine: Engine, tokenizer: Arc<Tokenizer>) -> Result<Arc<Self>> {
        let (loss, context, vocabulary) =
            (Arc::default(), engine.limits().context, engine.vocabulary());
        let started = Worker::start(engine, Decoders { tokenizer, loss: Arc::clone(&loss) });
        let (worker, handle) = started.map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot start the model's thread: {error}"))
        })?;
        Ok(Arc::new(Self { worker, loss, context, vocabulary, _joined: JoinOnDrop(Some(handle)) }))
    }

    /// Checks and submits a request. With `top`, it gets log-probabilities, and so many of the
    /// likeliest tokens.
    pub fn answer(
        self: &Arc<Self>,
        prompt: PreparedPrompt,
        mut generation: GenerationConfig,
        adaptation: Adaptation,
        stop: &[String],
        top: Option<usize>,
    ) -> Result<Answer<'static>> {
        let PreparedPrompt { ids, pictures, spec, mut guide } = prompt;
        let (prompt_tokens, processing) = (ids.len(), &mut generation.processing);
        processing.ranked = top.is_some();
        processing.mask = guide.as_mut().map(Guide::mask).transpose().map_err(Error::of_input)?;
        let request = Request::new(ids, RequestKind::Generate(generation), adaptation);
        let request = Request { pictures, ..request };
        request.check(self.context, self.vocabulary)?;

        let ((sender, receiver), has_left) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let updates = Updates { receiver, has_left: has_left.clone(), thread: self.clone() };
        let (decoder, last) = (spec.decoder(stop), Instant::now());
        let decoding = Decoding { sender, has_left, decoder, guide, last, is_over: false };
        self.worker.submit(request, Arc::new(Mutex::new(decoding)), top);
        Ok(Answer::new(updates, prompt_tokens))
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        _ = self.0.take().map(JoinHandle::join);
    }
}

impl Updates {
    /// The next one, unless it takes longer than `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<Update>> {
        match self.receiver.recv_timeout(timeout) {
            Ok(update) => update.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                let stopped = || Error::new(ErrorKind::Device, "the model's thread has stopped");
                Err(self.thread.loss.get().cloned().unwrap_or_else(stopped))
            }
        }
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        self.has_left.store(true, Ordering::Release);
        self.thread.worker.sweep();
    }
}

impl Host for Decoders {
    type Client = Client;

    fn has_left(client: &Client) -> bool {
        lock(client).has_left.load(Ordering::Acquire)
    }

    fn deliver(&mut self, tokens: Vec<(Client, engine::Result<Token>)>, scheduler: &mut Scheduler) {
        for (client, token) in tokens {
            let mut decoding = lock(&client);
            // Accepted drafts may run past a stop string.
            if !decoding.is_over {
                let update = token.map_err(Error::from);
                let update = update.and_then(|it| decoding.decode(it, &self.tokenizer, scheduler));
                _ = decoding.sender.send(update);
            }
        }
    }

    fn fail(&mut self, clients: Vec<Client>, error: engine::Error) {
        let error = Error::from(error);
        clients.iter().for_each(|client| _ = lock(client).sender.send(Err(error.clone())));
    }

    fn lose(&mut self, error: engine::Error) {
        _ = self.loss.set(error.into());
    }
}

impl Decoding {
    /// Decodes a token, and then ends its request or gives that its next masks.
    fn decode(
        &mut self,
        token: Token,
        tokenizer: &Tokenizer,
        scheduler: &mut Scheduler,
    ) -> Result<Update> {
        let (event, mut events) = (token.event, vec![]);
        match event.kind {
            EventKind::Sampled => {
                self.decoder.push(tokenizer, event.token, event.finish, &mut events)
            }
            _ => events.extend(event.finish.map(ReplyEvent::End)),
        }
        let has_ended = matches!(events.last(), Some(ReplyEvent::End(_)));
        let guide = self.guide.as_mut().filter(|_| !has_ended);
        let masks = guide.map_or(Ok(None), |guide| event.advance(guide));
        self.is_over = has_ended || masks.is_err();
        if self.is_over {
            scheduler.cancel(event.request);
        }
        if let Some(masks) = masks.map_err(Error::of_input)? {
            scheduler.guide(event.request, masks);
        }
        let time = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        Ok(Update { token, events, time })
    }
}

fn lock(client: &Client) -> MutexGuard<'_, Decoding> {
    client.lock().unwrap_or_else(PoisonError::into_inner)
}
