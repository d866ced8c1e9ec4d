//! Quantised language models and their kernels, on CPUs and every GPU.
//!
//! Open a [`Device`]; every call after that is the same on all of them.
//!
//! - To generate text, load a [`Model`], from a path or a hub id. Threads may share it.
//! - To embed or rerank, load an [`Encoder`]. To draw, load a [`Painter`]. For latents, load an
//!   [`Autoencoder`].
//! - To write a model as GGUF or CMF, make a [`Conversion`].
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
//! before the device is touched. The features `cmf`, `cuda`, `hub` and `wgpu` are on by default.

#![forbid(unsafe_code)]

mod autoencoder;
#[doc(hidden)]
pub mod backends;
mod chain;
#[doc(hidden)]
pub mod choice;
mod conversion;
mod device;
mod drawing;
mod encoder;
mod error;
mod experts;
#[cfg(feature = "hub")]
mod hub;
#[doc(hidden)]
pub mod internal;
mod matrix;
mod model;
mod naming;
mod options;
mod picture;
mod program;
mod progress;
mod recipe;
#[doc(hidden)]
pub mod source;
#[doc(hidden)]
pub mod stores;
mod tensor;

pub use autoencoder::{Autoencoder, AutoencoderOptions, Latents};
pub use chain::{Chain, Convolution};
pub use conversion::{Conversion, ConvertOptions};
pub use device::{Device, DeviceOptions};
pub use drawing::{DrawOptions, Painter, PainterOptions};
pub use encoder::{EncodeOptions, Encoder, EncoderOptions};
pub use error::{Error, ErrorKind, Result};
pub use experts::Experts;
pub use matrix::Matrix;
pub use model::{Adapter, Answer, LogProbs, Message, Model, ModelOptions, Tool, ToolCall};
pub use options::{Constraint, GenerateOptions, Reasoning};
pub use picture::Picture;
pub use program::{Builder, Program, Value};
pub use progress::{Observer, Progress};
#[doc(inline)]
pub use quantmill_engine::Draft;
#[doc(inline)]
pub use quantmill_graph::{CacheType, Precision};
#[doc(inline)]
pub use quantmill_quant::{Format, Shape};
#[doc(inline)]
pub use quantmill_text::ToolChoice;
#[doc(inline)]
pub use quantmill_text::reply::Finish;
pub use recipe::Recipe;
pub use tensor::Tensor;
