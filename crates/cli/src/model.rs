//! Finds a model, chooses a device that has room for it, and shows the progress of loading.

use std::str::FromStr;
use std::time::Instant;

use anyhow::{Result, anyhow};
use quantmill::internal::engine::{
    BuiltEngine, Bytes, CacheType, EngineBuilder, EngineConfig, Error, LoadProgress, Placement,
    Precision,
};
use quantmill::internal::files::{Checkpoint, ModelFiles};
use quantmill::internal::models::{Head, Recipe};
use quantmill::internal::text::Tokenizer;

use crate::Common;
use crate::device::Choice;
use crate::hub::{self, Need};
use crate::output::{Progress, note};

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
    cache_type: CacheType,
    /// The most memory to use on the device, or on each GPU of several, such as 6G or 512MiB
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    pub memory: Option<usize>,
}

impl LoadFlags {
    /// An engine that follows `--precision` and `--cache-type`.
    pub fn config(&self, head: Head, context: usize) -> EngineConfig {
        let config = EngineConfig::new(head, self.precision, context);
        EngineConfig { cache_type: self.cache_type, ..config }
    }
}

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF or CMF file, a checkpoint folder, a safetensors file, a name from `quantmill list`, or
    /// a hub id: owner/name[:Q4_K_M]
    pub model: String,
}

/// The value of `--ctx`: a count of tokens such as 8192 or 32k, or 0 for the model's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextArg(pub usize);

impl ContextArg {
    pub fn tokens(self, builder: &EngineBuilder) -> usize {
        if self.0 == 0 { builder.blueprint.architecture.context } else { self.0 }
    }
}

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

impl ModelArg {
    pub fn open(&self) -> Result<ModelFiles> {
        Ok(ModelFiles::open(&hub::resolve(&self.model, Need::Model)?)?)
    }

    /// The tokenizer alone, which needs no weights.
    pub fn open_tokenizer(&self) -> Result<Tokenizer> {
        let path = hub::resolve(&self.model, Need::Tokenizer)?;
        if ModelFiles::is_checkpoint(&path) {
            Ok(with_warnings(Tokenizer::from_folder(Checkpoint::folder_of(&path))?))
        } else {
            tokenizer(&ModelFiles::open(&path)?)
        }
    }
}

pub fn tokenizer(files: &ModelFiles) -> Result<Tokenizer> {
    Ok(with_warnings(Tokenizer::of(files)?))
}

fn with_warnings(tokenizer: Tokenizer) -> Tokenizer {
    print_warnings(tokenizer.warnings());
    tokenizer
}

fn print_warnings(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

impl Common {
    /// A builder that follows `--quant` and `--memory`. Its warnings are printed here.
    pub fn builder(&self, files: ModelFiles, base_skill: Option<&str>) -> Result<EngineBuilder> {
        let mut builder = EngineBuilder::new(files, self.load.quant, base_skill)?;
        builder.memory_limit = self.load.memory;
        print_warnings(&builder.warnings);
        Ok(builder)
    }

    /// Builds an engine on the device that `--device` selects.
    pub fn build(&self, builder: &EngineBuilder, config: EngineConfig) -> Result<BuiltEngine> {
        Ok(builder.build_placed(self.place(builder, &[config])?, show_progress(builder))?)
    }

    /// Places the model where there is room for each of `configs` in turn, and says where.
    pub fn place(&self, builder: &EngineBuilder, configs: &[EngineConfig]) -> Result<Placement> {
        let choice = self.choose_placement(builder, configs)?;
        choice.announce(choice.chosen.device.caps());
        if !choice.chosen.shares.is_empty() {
            note(&choice.chosen);
        }
        Ok(choice.chosen)
    }

    /// The same in silence.
    pub fn choose_placement(
        &self,
        builder: &EngineBuilder,
        configs: &[EngineConfig],
    ) -> Result<Choice<Placement>> {
        configs.iter().try_for_each(|config| config.check(&builder.blueprint.architecture))?;
        self.device.choose(true, |devices| match builder.place(configs, devices) {
            Err(error @ Error::DoesNotFit { .. }) if self.device.names_only_gpus() => {
                let ids = Vec::from_iter(devices.iter().map(|it| it.caps().id.as_str())).join(",");
                Err(anyhow!("{error}; `--device {ids},cpu` puts what does not fit on the host"))
            }
            placed => Ok(placed?),
        })
    }
}

/// Shows how much of the weights has been loaded, and then how long that took.
pub fn show_progress(builder: &EngineBuilder) -> impl FnMut(LoadProgress) {
    let (start, total) = (Instant::now(), Bytes(builder.blueprint.weight_bytes()));
    let (architecture, line) = (builder.blueprint.architecture.name, Progress::new());
    move |progress| match progress {
        LoadProgress::Loading(done) => line.set(format_args!("loading {done} of {total}")),
        LoadProgress::Done => {
            line.set("");
            let seconds = start.elapsed().as_secs_f64();
            note(format_args!("loaded {total} of {architecture} weights in {seconds:.1} s"));
        }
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
