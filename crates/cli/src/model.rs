//! The arguments that name a model, and the flags that every kind of model is loaded with.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};
use quantmill::{AutoencoderOptions, CacheType, EncoderOptions, ModelOptions, Precision, Recipe};

use crate::{WrongUsage, progress};

#[derive(clap::Args)]
pub struct LoadFlags {
    /// Quantise the weights while loading or converting: Q8_0, Q4_K_M, q8_2f...
    #[arg(long, global = true, value_name = "TYPE")]
    pub quant: Option<Recipe>,
    /// fast (f16 or int8 operands) or exact (f32 throughout)
    #[arg(long, global = true, default_value = "fast", value_parser = precision)]
    pub precision: Precision,
    /// The KV cache's format in fast precision: f16, or q8_0 at about half the size
    #[arg(long, global = true, value_name = "TYPE", default_value = "f16")]
    pub cache_type: CacheType,
    /// The most memory to use on the device, or on each GPU of several, such as 6G or 512MiB
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    pub memory: Option<usize>,
}

impl LoadFlags {
    pub fn for_language(&self) -> ModelOptions {
        let mut options = ModelOptions::default();
        (options.recipe, options.precision) = (self.quant, self.precision);
        (options.cache_type, options.memory) = (self.cache_type, self.memory);
        options.observer = progress::observer();
        options
    }

    pub fn for_encoder(&self, ctx: Option<ContextArg>) -> EncoderOptions {
        let mut options = EncoderOptions::default();
        (options.recipe, options.precision) = (self.quant, self.precision);
        (options.context, options.memory) = (ctx.map(|it| it.0), self.memory);
        options.observer = progress::observer();
        options
    }

    pub fn for_autoencoder(&self) -> Result<AutoencoderOptions> {
        ensure!(self.quant.is_none(), WrongUsage("an autoencoder takes no --quant".into()));
        let mut options = AutoencoderOptions::default();
        (options.precision, options.memory) = (self.precision, self.memory);
        options.observer = progress::observer();
        Ok(options)
    }
}

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF or CMF file, a checkpoint folder, a safetensors file, a name from `quantmill list`, or
    /// a hub id: owner/name[:Q4_K_M]
    pub model: PathBuf,
}

/// The value of `--ctx`: a count of tokens such as 8192 or 32k, or 0 for the model's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextArg(pub usize);

impl FromStr for ContextArg {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, unit) = match text.to_ascii_lowercase() {
            lower if lower.ends_with('k') => (&text[..text.len() - 1], 1 << 10),
            lower if lower.ends_with('m') => (&text[..text.len() - 1], 1 << 20),
            _ => (text, 1),
        };
        let tokens = number.parse().ok().and_then(|number: usize| number.checked_mul(unit));
        tokens.map(Self).ok_or("it is a count such as 8192 or 32k, or 0 for the model's own")
    }
}

fn precision(name: &str) -> Result<Precision, &'static str> {
    match name {
        "fast" => Ok(Precision::Fast),
        "exact" => Ok(Precision::Exact),
        _ => Err("it is fast or exact"),
    }
}

/// Units are binary, however they are spelled.
fn size(text: &str) -> Result<usize, &'static str> {
    const PROBLEM: &str = "a size is a number with K, M, G or T, such as 6G or 512MiB";
    let lower = text.to_ascii_lowercase();
    let number = lower.trim_end_matches(char::is_alphabetic);
    let shift = match &lower[number.len()..] {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(PROBLEM),
    };
    let number = number.trim().parse::<f64>().ok().filter(|&number| number > 0.0);
    Ok((number.ok_or(PROBLEM)? * (1_u64 << shift) as f64) as usize)
}
