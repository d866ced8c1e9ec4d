//! Runs requests on a resident model. Internal to quantmill: use the `quantmill` crate.
//!
//! A [`EngineConfig`] says how much there is to do, and gives a [`MemoryEstimate`] before anything is loaded. The
//! [`Scheduler`] turns requests into batches and knows nothing of devices; an [`Engine`] joins it
//! to the compiled programs of a model and its skills.

#![forbid(unsafe_code)]

mod answer;
mod budget;
mod engine;
mod error;
pub mod images;
mod pages;
mod perplexity;
mod pool;
mod probe;
mod request;
mod scheduler;
mod scope;
mod stop;
mod task;

pub use answer::{Answer, Question, Record};
pub use budget::{Bytes, EngineConfig, MemoryEstimate};
pub use engine::Engine;
pub use error::{Error, Result};
pub use perplexity::Perplexity;
pub use request::{
    Adaptation, Event, Finish, GenerationConfig, LogitProcessing, Request, RequestId, RequestKind,
};
pub use scheduler::{Scheduler, SchedulerStats};
pub use scope::CacheScope;
pub use stop::StopStrings;
