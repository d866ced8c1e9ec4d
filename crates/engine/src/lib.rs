//! Loads a model and runs requests on it. Internal to quantmill: use the `quantmill` crate.
//!
//! An [`EngineBuilder`] turns a model's files and an [`EngineConfig`] into an [`Engine`], after
//! checking that it fits in memory. The [`Scheduler`] turns requests into batches and manages the
//! pages of the KV cache and the slots of recurrent state, without knowing about devices. The engine
//! runs those batches on the model's compiled programs.

#![forbid(unsafe_code)]

mod adaptations;
mod branches;
mod builder;
mod cache;
mod config;
mod drafts;
pub mod drawing;
mod dry;
pub mod encoder;
mod engine;
mod error;
pub mod images;
mod memory;
mod pages;
mod placement;
mod pool;
mod probe;
mod processing;
mod prompter;
mod request;
mod sampling;
mod saved_state;
mod scheduler;
mod scope;
mod scoring;
mod sizing;
mod slots;
mod task;
pub mod vision;
pub mod worker;

pub use adaptations::Adaptations;
pub use builder::{BuiltEngine, EngineBuilder, LoadProgress, memory_budget};
pub use cache::Capacity;
pub use config::EngineConfig;
pub use drafts::{
    Draft, DraftCounts, DraftRequest, Drafter, GuidedDrafts, NgramDrafter, Speculation, StepCosts,
    drafters_beside, rank_drafters,
};
pub use dry::Dry;
pub use engine::Engine;
pub use error::{Error, Result};
pub use memory::{Bytes, MemoryEstimate};
pub use placement::Placement;
pub use probe::is_device_lost;
pub use processing::{LogitProcessing, Repetition};
pub use prompter::{PreparedPrompt, Prompter};
pub use quantmill_graph::{CacheType, Precision, Sampling};
pub use quantmill_models::Head;
pub use quantmill_text::reply::Finish;
pub use request::{
    Adaptation, Event, EventKind, GenerationConfig, Request, RequestGroup, RequestId, RequestKind,
};
pub use sampling::SamplingOptions;
pub use scheduler::{Phases, Scheduler, SchedulerStats};
pub use scope::CacheScope;
