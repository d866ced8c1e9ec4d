//! Weight formats. Internal to quantmill: use the `quantmill` crate.
//!
//! Every quantised weight is `scale * value(code) + offset`. A format says how its bits split into
//! those [`Planes`], and that is all a back end knows of it: kernels are written once for each kind
//! of [`Codes`] and [`Scales`], not once for each format.

#![forbid(unsafe_code)]

mod error;
mod formats;
mod grid;
mod layout;
mod packed;
pub mod panels;
mod planes;
mod quantise;
mod random;

pub use error::{Error, Result};
pub use formats::Format;
pub use grid::{BytePlanes, Grid};
pub use layout::{Codes, Encoding, FP8_BLOCK, Float, Layout, Scales, Shift};
pub use packed::{Packed, Shape};
pub use planes::Planes;
