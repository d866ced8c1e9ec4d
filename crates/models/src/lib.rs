//! Model architectures. Internal to quantmill: use the `quantmill` crate.
//!
//! Each language model family is one file in `families/`, written over the shared `layers/`.
//! Tracing its function gives an [`Architecture`]: a program whose weights are still names. A
//! [`Blueprint`] matches those names with the tensors in a model's files, and needs no device.
//! Loading it gives a [`LoadedModel`], which binds the program to resident weights.

#![forbid(unsafe_code)]

mod adapter;
mod architecture;
pub mod autoencoder;
mod blueprint;
pub mod conformance;
mod convention;
pub mod diffusion;
mod drafter;
pub mod encoder;
mod error;
mod export;
mod families;
mod join;
mod json;
mod keys;
mod layers;
mod load;
mod mlx;
mod names;
mod parameter;
mod recipe;
mod skill;
mod tensors;
mod trace;
pub mod vision;

pub use adapter::Adapter;
pub use architecture::{Architecture, Head};
pub use blueprint::Blueprint;
pub use drafter::{DraftBlueprint, DraftKind, DraftSizes, LoadedDrafter, Shortlist};
pub use error::{Error, Result};
pub use export::Writing;
pub use families::{architectures, decoder_type, is_supported};
pub use load::{KvCaches, LoadedAdapter, LoadedModel, Variant};
pub use parameter::{Declaration, Parameter, ParameterKind, Parameters};
pub use recipe::Recipe;
pub use skill::Skill;
