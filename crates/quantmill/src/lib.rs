//! Quantised language models and their kernels, on CPUs and every GPU.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod backends;
mod device;
mod error;

pub use device::{Device, DeviceOptions};
pub use error::{Error, ErrorKind, Result};
