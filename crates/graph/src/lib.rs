//! Programs, and the interface to the devices that run them. Internal to quantmill: use the
//! `quantmill` crate.
//!
//! A model describes a [`Program`] with a [`Builder`]. A [`Device`] compiles it once, for some
//! [`Limits`], to an [`Executable`]. Whatever changes between steps is data in a [`Batch`].

#![forbid(unsafe_code)]

mod attention;
mod batch;
mod bind;
mod bucket;
mod builder;
pub mod conformance;
mod cost;
mod delta_net;
mod device;
pub mod encoding;
mod error;
mod fusion;
mod handles;
mod image;
pub mod kernel_cache;
mod kv_cache;
mod logit_edits;
mod lora;
mod mamba;
mod op;
mod operands;
mod oracle;
mod planner;
mod positions;
mod program;
mod sampling;
mod stages;
mod state;
mod streaming;
mod validate;

pub use attention::{Attention, AttentionLayer, Heads, Latent, Mask, QueryGrowth, Rope};
pub use batch::{
    Batch, MAX_DECODE_ROWS, NO_PAGE, OutputRow, PAGE_TOKENS, PREVIOUS_OUTPUT, Phase, Sequence,
};
pub use bind::Bindings;
pub use bucket::{Bucket, Bucketing};
pub use builder::Builder;
pub use delta_net::{DeltaHeads, DeltaNet, DeltaNetLayer};
pub use device::{Caps, Device, Executable, KernelTime, Limits};
pub use error::{Error, Result};
pub use handles::{Element, Tensor, TensorSpec, Weight};
pub use image::{
    ConvWindow, Convolution, Filter, GroupNorm, ImageOp, ImageShape, NormActivation, PaddingMode,
};
pub use kv_cache::{CacheType, KvCache};
pub use logit_edits::{LogitBias, LogitEdits, TOP_LOG_PROBS_WIDTH};
pub use lora::{Lora, NO_ADAPTER};
pub use mamba::{CausalConvolution, Mamba, MambaHeads, MambaLayer, ShortConvolution};
pub use op::{
    Activation, Affine, Epilogue, ExpertGroups, ExpertSelection, Experts, LayerNorm, Linear, Norm,
    Op, Projection, Residual, Route, Routing, Scoring,
};
pub use oracle::Oracle;
pub use planner::{MemoryPlan, plan};
pub use positions::AXES;
pub use program::{Location, Precision, Program, Rows, Value, ValueInfo};
pub use sampling::{NO_TOKEN, Sampling};
pub use stages::{Stage, largest_by_place};
pub use state::{RecurrentState, RowSlots, StateGroup, StateSlots};
pub use streaming::{HostWeight, StreamedWeight};
