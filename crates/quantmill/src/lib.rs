//! Quantised language models and their kernels, on CPUs and every GPU.
//!
//! Open a [`Device`]; every call after that is the same on all of them.
//!
//! - To generate text, load a [`Model`].
//! - For `y = x Wᵀ` on quantised weights, upload a [`Matrix`], and multiply host slices or resident
//!   [`Tensor`]s with it.
//! - For several ops or a mixture of [`Experts`], chain them with a [`Builder`] into a [`Program`].
//! - For convolutions and group norms on images, build one with a [`Chain`].
//!
//! ```
//! use quantmill::{Device, Matrix, Shape};
//!
//! let device = Device::open("cpu")?; // or "auto", "cuda", "wgpu:1"
//! let quants: Vec<i8> = (-32..32).collect();
//! let matrix = Matrix::from_int8(&device, Shape::matrix(2, 32), &quants, &[0.5, 0.25])?;
//! let y = matrix.multiply(&[1.0; 32])?;
//! assert!((y[0] + 264.0).abs() < 1.0 && (y[1] - 124.0).abs() < 1.0);
//! # Ok::<(), quantmill::Error>(())
//! ```
//!
//! A wrong length, a ragged block or an oversized request is an [`Error`] with an [`ErrorKind`],
//! before the device is touched. The features `cmf`, `cuda` and `wgpu` are on by default, and need
//! nothing but Rust to build.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod backends;
mod chain;
#[doc(hidden)]
pub mod choice;
mod device;
mod error;
mod experts;
#[cfg(feature = "hub")]
mod hub;
#[doc(hidden)]
pub mod internal;
mod matrix;
mod model;
mod options;
mod program;
mod progress;
#[doc(hidden)]
pub mod source;
mod tensor;

pub use chain::{Chain, Convolution};
pub use device::{Device, DeviceOptions};
pub use error::{Error, ErrorKind, Result};
pub use experts::Experts;
pub use matrix::Matrix;
pub use model::{Adapter, Answer, Message, Model, ModelOptions};
pub use options::{Constraint, GenerateOptions};
pub use program::{Builder, Program, Value};
pub use progress::{Observer, Progress};
#[doc(inline)]
pub use quantmill_engine::Draft;
#[doc(inline)]
pub use quantmill_graph::{CacheType, Precision};
#[doc(inline)]
pub use quantmill_quant::{Format, Shape};
#[doc(inline)]
pub use quantmill_text::reply::Finish;
pub use tensor::Tensor;
