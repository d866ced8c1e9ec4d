//! The CUDA back end. Internal to quantmill: use the `quantmill` crate.
//!
//! Building needs no toolkit. The driver and NVRTC are loaded at run time, and each kernel in
//! `kernels/` is compiled for the formats and tile sizes that a program uses, then cached on disk.
//! A batch's size is rounded up to a bucket, and the program is lowered to launches once per
//! bucket. From then on, a step is one replay of a CUDA graph.

#![allow(unsafe_code, reason = "the driver and NVRTC are C libraries")]

mod device;
mod driver;
mod executable;
mod grids;
mod hardware;
mod kernel;
mod layout;
mod library;
mod nvrtc;
mod ops;
mod repack;
mod streaming;

pub use device::{Cuda, Options};
