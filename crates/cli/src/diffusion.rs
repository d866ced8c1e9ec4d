//! Finds the parts of a diffusion model, and a device that has room for each.

use std::path::{Path, PathBuf};

use anyhow::Result;
use quantmill::PainterOptions;
use quantmill::internal::engine::drawing::{DiffusionModel, DrawJob, Pipeline, Planner};

use crate::Common;
use crate::hub;
use crate::output::note;

#[derive(clap::Args)]
pub struct DiffusionFlags {
    /// For a diffusion model: a Qwen3 model in any kind of file, or a pipeline that has one
    #[arg(long, value_name = "MODEL")]
    text_encoder: Option<PathBuf>,
    /// For a diffusion model: its tokenizer, if the text encoder comes without one
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<PathBuf>,
    /// For a diffusion model: an autoencoder, or a pipeline that has one
    #[arg(long, value_name = "MODEL")]
    vae: Option<PathBuf>,
    /// For a diffusion model: which defaults it gets [default: what its files or its name say]
    #[arg(long)]
    variant: Option<Variant>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Variant {
    Distilled,
    Base,
}

impl DiffusionFlags {
    /// Whether the model `name` is a diffusion model, as far as can be told without a download. A
    /// hub id counts as one if it `is_alone` and a part is named for it.
    pub fn is_for(&self, name: &str, is_alone: bool) -> bool {
        let path = Path::new(name);
        let names_part = self.text_encoder.is_some() || self.vae.is_some();
        if path.exists() { DiffusionModel::is_at(path) } else { is_alone && names_part }
    }

    /// Opens the model `name` with these LoRAs and their strengths.
    pub fn open(&self, name: &str, loras: &[(PathBuf, f32)], common: &Common) -> Result<Planner> {
        let mut options = PainterOptions::default();
        (options.text_encoder, options.tokenizer) =
            (self.text_encoder.clone(), self.tokenizer.clone());
        (options.autoencoder, options.loras) = (self.vae.clone(), loras.into());
        options.is_distilled = self.variant.map(|variant| variant == Variant::Distilled);
        (options.recipe, options.precision) =
            (common.load.quant.map(Into::into), common.load.precision);
        options.observer = hub::observer();
        let planner = options.planner(Path::new(name))?;
        let variant = if planner.model.is_distilled { "distilled" } else { "base" };
        note(format_args!(
            "{}, taken as {variant} (see --variant)",
            planner.model.transformer.facts().name
        ));
        Ok(planner)
    }
}

impl Common {
    /// A pipeline on the fastest device that has room for `job`.
    pub fn pipeline(&self, planner: &Planner, job: &DrawJob) -> Result<Pipeline> {
        let on = |device| Pipeline::new(planner.clone(), device, self.load.memory);
        Ok(on(self.device.open(|device| Ok(on(device.clone()).check_fits(job)?))?))
    }
}

/// The last component of a path or a hub id. It tells no one where the model is kept.
pub fn short_name(model: &str) -> &str {
    Path::new(model).file_name().and_then(|name| name.to_str()).unwrap_or(model)
}
