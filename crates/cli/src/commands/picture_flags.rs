//! The flags for pictures in prompts, which `run` and `serve` share.

use std::num::NonZeroUsize;

use quantmill::ModelOptions;

#[derive(clap::Args)]
pub struct PictureFlags {
    /// The vision tower: the path or hub id of an mmproj file, or off [default: a checkpoint's own,
    /// or an mmproj file beside a GGUF model or in its repository]
    #[arg(long, value_name = "SOURCE")]
    mmproj: Option<String>,
    /// The most tokens for a picture, where the model has a choice of sizes [default: its
    /// processor's, up to 4096]
    #[arg(long, value_name = "N")]
    image_tokens: Option<NonZeroUsize>,
}

const OFF: &str = "off";

impl PictureFlags {
    /// These flags for a further model, which a tower that they name would not fit.
    pub fn without_tower(&self) -> Self {
        Self { mmproj: self.mmproj.clone().filter(|source| source == OFF), ..*self }
    }

    pub fn apply(&self, options: &mut ModelOptions) {
        options.picture_tokens = self.image_tokens.map(NonZeroUsize::get);
        options.pictures = self.mmproj.is_none();
        options.projector = self.mmproj.as_ref().filter(|&source| source != OFF).map(Into::into);
    }
}
