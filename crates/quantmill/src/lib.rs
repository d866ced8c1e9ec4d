//! Quantised language models and their kernels, on CPUs and every GPU.
//!
//! Open a [`Device`]; every call after that is the same on all of them.
//!
//! - To generate text, load a [`Model`], from a path or a hub id. Threads may share it.
//! - To embed or rerank, load an [`Encoder`]. To draw, load a [`Painter`]. For latents, load an
//!   [`Autoencoder`].
//! - To write a model as GGUF or CMF, make a [`Conversion`]. To learn what it is and what it needs,
//!   make an [`Inspection`].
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
mod backends;
mod chain;
mod choice;
mod conversion;
mod device;
mod drawing;
mod encoder;
mod error;
mod experts;
#[cfg(feature = "hub")]
mod hub;
mod inspection;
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
mod source;
mod stores;
mod tensor;
mod tokenizer;

pub use autoencoder::{Autoencoder, AutoencoderOptions, Decoded, LatentLayout, Latents};
pub use chain::{Chain, Convolution};
pub use conversion::{Conversion, ConvertOptions};
pub use device::{Device, DeviceOptions};
pub use drawing::{DrawOptions, Drawing, Painter, PainterOptions};
pub use encoder::{EncodeOptions, Encoded, Encoder, EncoderOptions};
pub use error::{Error, ErrorKind, Result};
pub use experts::Experts;
pub use inspection::{Description, Inspection, ModelKind};
pub use matrix::Matrix;
pub use model::{
    Adapter, Answer, AnswerStats, LogProbs, Message, Model, ModelOptions, Scorer, Tool, ToolCall,
    UnloadedModel,
};
pub use options::{Constraint, GenerateOptions, Reasoning};
pub use picture::Picture;
pub use program::{Builder, Program, Value};
pub use progress::{Observer, Progress};
#[doc(inline)]
pub use quantmill_engine::Draft;
#[doc(inline)]
pub use quantmill_files::Space;
#[doc(inline)]
pub use quantmill_graph::{CacheType, Precision};
#[doc(inline)]
pub use quantmill_quant::{Format, Shape};
#[doc(inline)]
pub use quantmill_text::ToolChoice;
#[doc(inline)]
pub use quantmill_text::reply::Finish;
pub use recipe::Recipe;
pub use source::pull;
pub use stores::{StoredModel, stored_models};
pub use tensor::Tensor;
pub use tokenizer::Tokenizer;
