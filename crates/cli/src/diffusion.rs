//! The flags that name the parts of a diffusion model.

use std::path::PathBuf;

use quantmill::PainterOptions;

use crate::model::LoadFlags;
use crate::progress;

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
    pub fn names_a_part(&self) -> bool {
        self.text_encoder.is_some() || self.vae.is_some()
    }

    /// `loras` come with their strengths.
    pub fn options(&self, loras: Vec<(PathBuf, f32)>, load: &LoadFlags) -> PainterOptions {
        let mut options = PainterOptions::default();
        (options.text_encoder, options.tokenizer) =
            (self.text_encoder.clone(), self.tokenizer.clone());
        (options.autoencoder, options.loras) = (self.vae.clone(), loras);
        options.is_distilled = self.variant.map(|variant| variant == Variant::Distilled);
        (options.recipe, options.precision) = (load.quant, load.precision);
        (options.memory, options.observer) = (load.memory, progress::observer());
        options
    }
}
