//! The models on offer, and which of them are in memory.
//!
//! A request holds a [`Lease`] on its model, which is a read lock. Unloading takes the write lock, so
//! it waits for the requests in hand, and later ones wait behind it and then load the model again.
//! No request is lost, and no model is starved.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;

use axum::http::StatusCode;
use quantmill_engine::SchedulerStats;
use tokio::sync::{self, OwnedRwLockReadGuard, RwLock};
use tokio::task::spawn_blocking;

use crate::drawing::DrawingWorker;
use crate::encoding::EncoderWorker;
use crate::error::{Error, Result};
use crate::model::ServedModel;
use crate::offer::{Kind, Loaded, Loader, Offer, Resident};
use crate::worker::Worker;

/// The thread of each model that is in memory, by the model's index.
pub type Threads = Arc<Mutex<HashMap<usize, JoinHandle<()>>>>;

/// Keeps a model in memory.
pub type Lease<T> = OwnedRwLockReadGuard<Option<Running>, T>;

/// A model in memory, with the way to its thread.
pub enum Running {
    Language(Language),
    Encoder(EncoderWorker),
    Drawing(DrawingWorker),
}

pub struct Language {
    pub served: Arc<ServedModel>,
    pub worker: Worker,
}

pub struct Entry {
    /// Its own name, then those of its skills and adapters.
    pub names: Vec<String>,
    pub kind: Kind,
    /// As of when it was last loaded.
    pub context: AtomicUsize,
    /// Whether its prompts may have pictures. That is known once it has been loaded.
    pub reads_pictures: OnceLock<bool>,
    running: Arc<RwLock<Option<Running>>>,
    /// The memory that it takes, or 0 while it is not loaded.
    bytes: AtomicUsize,
    last_use: AtomicU64,
    /// The requests that find it unloaded queue here, so that one load serves all of them.
    queue: sync::Mutex<()>,
    loader: Mutex<Loader>,
}

pub struct Models {
    pub entries: Vec<Entry>,
    pub threads: Threads,
    /// Counts uses, to order them.
    clock: AtomicU64,
    /// One model is loaded at a time.
    loading: sync::Mutex<()>,
}

impl Running {
    fn start(model: Loaded) -> std::io::Result<(Self, JoinHandle<()>)> {
        Ok(match model {
            Loaded::Language(model) => {
                let (engine, served) = model.split();
                let (worker, thread) = Worker::start(engine)?;
                (Self::Language(Language { served: Arc::new(served), worker }), thread)
            }
            Loaded::Encoder(encoder) => {
                let (worker, thread) = EncoderWorker::start(encoder)?;
                (Self::Encoder(worker), thread)
            }
            Loaded::Diffusion(pipeline) => {
                let (worker, thread) = DrawingWorker::start(*pipeline)?;
                (Self::Drawing(worker), thread)
            }
        })
    }

    pub fn language(&self) -> Option<&Language> {
        if let Self::Language(language) = self { Some(language) } else { None }
    }

    fn reads_pictures(&self) -> bool {
        self.language().is_some_and(|it| it.served.picture_reader.is_some())
    }

    pub fn drawing(&self) -> Option<&DrawingWorker> {
        if let Self::Drawing(worker) = self { Some(worker) } else { None }
    }

    pub fn encoder(&self) -> Option<&EncoderWorker> {
        if let Self::Encoder(encoder) = self { Some(encoder) } else { None }
    }
}

impl Models {
    pub fn start(offers: Vec<Offer>) -> std::io::Result<Self> {
        let (mut entries, threads) = (vec![], Threads::default());
        for (index, Offer { names, kind, context, resident, loader }) in
            offers.into_iter().enumerate()
        {
            let bytes = resident.as_ref().map_or(0, |resident| resident.bytes);
            let (running, thread) =
                resident.map(|it| Running::start(it.model)).transpose()?.unzip();
            let reads_pictures = running.as_ref().map(Running::reads_pictures);
            lock(&threads).extend(thread.map(|thread| (index, thread)));
            entries.push(Entry {
                names,
                kind,
                context: context.into(),
                reads_pictures: reads_pictures.map_or_else(OnceLock::new, OnceLock::from),
                running: Arc::new(RwLock::new(running)),
                bytes: bytes.into(),
                last_use: AtomicU64::new(0),
                queue: sync::Mutex::default(),
                loader: Mutex::new(loader),
            });
        }
        Ok(Self { entries, threads, clock: AtomicU64::new(1), loading: sync::Mutex::default() })
    }

    /// Every name that a request may give, with its model.
    pub fn names(&self) -> impl Iterator<Item = (&str, &Entry)> {
        self.entries.iter().flat_map(|entry| entry.names.iter().map(move |name| (&**name, entry)))
    }

    pub fn index_of(&self, name: &str) -> Result<usize> {
        self.entries.iter().position(|it| it.names.iter().any(|own| own == name)).ok_or_else(|| {
            let known = Vec::from_iter(self.names().map(|(name, _)| name)).join(", ");
            not_found(format!("there is no model `{name}`; this server has {known}"))
        })
    }

    /// The model of this name, or without a name the first of its kind.
    pub fn find(&self, name: Option<&str>, kind: Kind) -> Result<usize> {
        let Some(name) = name else {
            let first = self.entries.iter().position(|entry| entry.kind == kind);
            return first
                .ok_or_else(|| not_found(format!("none of this server's models is {kind}")));
        };
        let index = self.index_of(name)?;
        match self.entries[index].kind {
            own if own == kind => Ok(index),
            own => Err(Error::in_field(
                "model",
                format!("{name} is {own}, but this route needs {kind}"),
            )),
        }
    }

    /// Waits until the model is in memory, and gives the part of it that `view` picks.
    pub async fn lease<T>(
        self: &Arc<Self>,
        index: usize,
        view: fn(&Running) -> Option<&T>,
    ) -> Result<Lease<T>> {
        let entry = &self.entries[index];
        let guard = match entry.running.clone().try_read_owned().ok().filter(|it| it.is_some()) {
            Some(guard) => guard,
            // As a task of its own, a swap is completed even if the client leaves.
            None => tokio::spawn(self.clone().bring_in(index)).await??,
        };
        entry.last_use.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        OwnedRwLockReadGuard::try_map(guard, |running| view(running.as_ref()?))
            .map_err(|_| Error::internal("the model is of another kind than was offered"))
    }

    /// Fails once the device of any model in memory is lost.
    pub fn health(&self) -> Result<()> {
        let mut guards = self.entries.iter().filter_map(|entry| entry.running.try_read().ok());
        guards.try_for_each(|running| match &*running {
            Some(Running::Language(language)) => language.worker.health(),
            Some(Running::Encoder(worker)) => worker.health.check(),
            Some(Running::Drawing(worker)) => worker.health.check(),
            None => Ok(()),
        })
    }

    /// The name and the load of the first language model that is in memory.
    pub fn stats(&self) -> (&str, SchedulerStats) {
        let first = self.entries.iter().find_map(|entry| {
            let stats = entry.running.try_read().ok()?.as_ref()?.language()?.worker.stats();
            Some((&*entry.names[0], stats))
        });
        first.unwrap_or((self.names().next().map_or("", |it| it.0), SchedulerStats::default()))
    }

    async fn bring_in(self: Arc<Self>, index: usize) -> Result<Lease<Option<Running>>> {
        let entry = &self.entries[index];
        let _turn = entry.queue.lock().await;
        if let Some(guard) =
            Some(entry.running.clone().read_owned().await).filter(|it| it.is_some())
        {
            return Ok(guard);
        }
        let _only_load = self.loading.lock().await;
        let Resident { model, bytes } = self.load(index).await?;
        let (context, name) = (model.context(), &entry.names[0]);
        let (running, thread) = Running::start(model).map_err(Error::internal)?;
        lock(&self.threads).insert(index, thread);
        entry.context.store(context, Relaxed);
        _ = entry.reads_pictures.set(running.reads_pictures());
        entry.bytes.store(bytes, Relaxed);
        tracing::info!("loaded {name}");
        let mut guard = entry.running.clone().write_owned().await;
        *guard = Some(running);
        Ok(guard.downgrade())
    }

    /// Unloads others until there is room: idle ones first, and of those the least recently used.
    async fn load(self: &Arc<Self>, index: usize) -> Result<Resident> {
        let failed = |problem: &str| {
            let message = format!("cannot load {}: {problem}", self.entries[index].names[0]);
            Error::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("model_not_loaded")
        };
        loop {
            let taken = self.entries.iter().map(|entry| entry.bytes.load(Relaxed)).sum();
            let models = self.clone();
            let attempt = spawn_blocking(move || lock(&models.entries[index].loader)(taken));
            if let Some(resident) = attempt.await?.map_err(|problem| failed(&problem))? {
                return Ok(resident);
            }
            let loaded = Vec::from_iter(lock(&self.threads).keys().copied());
            let victim = loaded.into_iter().min_by_key(|&other| {
                let Entry { running, last_use, .. } = &self.entries[other];
                (running.try_write().is_err(), last_use.load(Relaxed), other)
            });
            self.unload(victim.ok_or_else(|| failed("there is no memory for it, even alone"))?)
                .await?;
        }
    }

    async fn unload(&self, index: usize) -> Result<()> {
        let entry = &self.entries[index];
        *entry.running.write().await = None;
        entry.bytes.store(0, Relaxed);
        // The thread owns the model, so the memory is free once it has ended.
        let thread = lock(&self.threads).remove(&index);
        spawn_blocking(|| drop(thread.map(JoinHandle::join))).await?;
        tracing::info!("unloaded {}", entry.names[0]);
        Ok(())
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn not_found(message: String) -> Error {
    Error::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
}
