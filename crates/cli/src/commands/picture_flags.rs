//! The flags for pictures in prompts, which `run` and `serve` share.

use std::num::NonZeroUsize;

use anyhow::Result;
use quantmill::internal::engine::EngineBuilder;

use crate::hub::{self, Need};
use crate::model::ModelArg;
use crate::output::note;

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

    /// Gives `builder` the tower that these flags call for, if there is one. `model` is what it has
    /// opened. A tower that nobody has named may be unusable, and that is only a warning.
    pub fn add_tower(&self, builder: &mut EngineBuilder, model: &ModelArg) -> Result<()> {
        let most_tokens = self.image_tokens.map(NonZeroUsize::get);
        match self.mmproj.as_deref() {
            Some(OFF) => {}
            Some(source) => {
                builder.add_tower(&hub::resolve(source, Need::Projector)?, most_tokens)?
            }
            None => match builder.find_tower(most_tokens, || hub::projectors_of(&model.model)) {
                Ok(Some(path)) => note(format_args!("pictures go through {}", path.display())),
                Ok(None) => {}
                Err(error) => note(format_args!("warning: the model reads only text: {error}")),
            },
        }
        Ok(())
    }
}
