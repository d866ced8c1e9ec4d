//! Programs and the seam to the devices that run them. Internal to quantmill: use the `quantmill`
//! crate.
//!
//! A model describes a [`Program`] with a [`Builder`]. A [`Device`] compiles it once, for some
//! [`Limits`], to an [`Executable`]. Whatever changes between steps is data in a [`Batch`].

#![forbid(unsafe_code)]

mod admit;
mod batch;
mod bind;
mod bucket;
mod builder;
pub mod conformance;
mod device;
pub mod encoding;
mod error;
mod fusion;
mod image;
pub mod kernel_cache;
mod logit_edits;
mod low_rank;
mod op;
mod operands;
mod oracle;
mod planner;
mod program;
mod resident;
mod sampling;
mod state;
mod work;

pub use batch::{Batch, NO_PAGE, Output, PAGE_TOKENS, PREVIOUS_OUTPUT, Sequence};
pub use bind::Bindings;
pub use bucket::{Bucket, Bucketing};
pub use builder::Builder;
pub use device::{Caps, Device, Executable, KernelTime, Limits};
pub use error::{Error, Result};
pub use image::{Border, Convolution, Filter, Grid, GroupNorm, ImageOp, NormActivation, Window};
pub use logit_edits::{Bias, LogitEdits, RANKED_TOKENS};
pub use low_rank::{LowRank, NO_ADAPTER};
pub use op::{
    Activation, Attention, AttentionLayer, Epilogue, Experts, Heads, KvCache, Linear, Mixture,
    Norm, Op, Projection, Residual, Rope, Route, Routing, Scoring,
};
pub use oracle::Oracle;
pub use planner::{Plan, plan};
pub use program::{Home, Precision, Program, Rows, Value, ValueInfo};
pub use resident::{Element, Tensor, TensorSpec, Weight};
pub use sampling::{NO_TOKEN, Sampling};
pub use state::StateGroup;
