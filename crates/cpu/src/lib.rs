//! The CPU back end. Internal to quantmill: use the `quantmill` crate.
//!
//! Weights are repacked into panels of 16 interleaved rows. Kernels are written once, over the
//! 16-lane vectors of an instruction set. Each op divides its work into items, which a thread pool
//! runs.
//!
//! Every sum is taken in an order that depends on neither the thread count nor the batch, so a row
//! gets the same bits however it is scheduled.

#![allow(unsafe_code, reason = "intrinsics, and buffers that threads write disjoint parts of")]

mod device;
mod executable;
mod host;
mod isa;
mod kernels;
mod memory;
mod ops;
mod profile;
mod step;
mod thread_pool;
mod weight;
mod workspace;

pub use device::Cpu;
