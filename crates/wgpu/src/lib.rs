//! The Vulkan, Metal and DX12 back end. Internal to quantmill: use the `quantmill` crate.
//!
//! `ops` lowers each op of a program to launches of the WGSL in `kernels/`, once per bucket of
//! batch sizes. An executable keeps their pipelines and bind groups, so a step only writes its
//! batch, submits its commands, and later waits for its outputs.

mod adapter;
mod bucket;
mod budget;
mod device;
mod executable;
mod fallback;
mod gpu;
mod launch;
mod layout;
mod matrix_units;
mod ops;
mod pipelines;
mod preprocess;
mod prescale;
mod profile;
mod repack;
mod shader;
mod streaming;
mod tensor;
#[cfg(test)]
mod tests;
mod weight;

pub use adapter::Adapter;
pub use device::{Options, Wgpu};
