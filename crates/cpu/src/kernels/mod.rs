//! Single-threaded arithmetic, written once for every instruction set.

pub mod delta_rule;
pub mod floats;
pub mod fp8;
pub mod int16;
pub mod int8;
pub mod latent;
pub mod lora;
pub mod vector;
