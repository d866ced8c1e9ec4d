//! The parts of the engine that need no device. The `quantmill` crate tests it with models.

mod branches;
mod built;
mod chat;
mod drafters;
mod fairness;
mod mock;
mod phases;
mod placement;
mod processing;
mod scheduler;
mod speculation;
