//! Model architectures. Internal to quantmill: use the `quantmill` crate.
//!
//! There is one decoder, and a [`Config`] says which variant of it a model is. A [`Blueprint`] is a
//! model that has been checked and sized without a device; loading it gives a [`Decoder`], which
//! describes itself as a program.

#![forbid(unsafe_code)]

mod adapter;
pub mod autoencoder;
mod blueprint;
mod checklist;
mod config;
mod cost;
mod decoder;
mod error;
mod json;
mod load;
mod part;
mod recipe;
mod rope;
mod skill;

pub use adapter::Adapter;
pub use blueprint::Blueprint;
pub use config::{
    Config, FeedForward, Layer, Mixture, Multipliers, Rare, SharedExpert, architectures,
};
pub use cost::PageCounts;
pub use decoder::{Caches, Decoder, Head};
pub use error::{Error, Result};
pub use part::{Part, Usage};
pub use recipe::Recipe;
pub use rope::{Rotary, Scaling, Yarn};
