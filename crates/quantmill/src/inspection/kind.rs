//! Tells what kind of model a path holds.

use std::fmt;
use std::path::Path;

use quantmill_files::{AdapterFiles, ModelFiles, safetensors_entries};
use quantmill_models::autoencoder::AutoencoderFiles;
use quantmill_models::diffusion::DiffusionModel;
use quantmill_models::encoder::is_encoder;
use quantmill_models::{self as models, Blueprint};

use crate::source::{self, Need};
use crate::stored_models;

/// What diffusers calls the weights in a LoRA's folder.
pub const LORA_STEM: &str = "pytorch_lora_weights";

/// What a file or a folder holds. It prints with its article, as in `a drafter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelKind {
    /// For a [`crate::Model`].
    Language,
    /// For an [`crate::Encoder`].
    Encoder,
    /// For a [`crate::Painter`].
    Diffusion,
    /// For an [`crate::Autoencoder`].
    Autoencoder,
    /// A diffusion model such as SDXL, of which only the autoencoder is supported.
    OtherDiffusion,
    /// A LoRA adapter of a language model.
    Adapter,
    /// A LoRA of a diffusion model.
    DiffusionLora,
    /// A vision tower in an `mmproj` file.
    Projector,
    /// A model that only drafts for another.
    Drafter,
}

impl ModelKind {
    /// The kind of a path, or of a model that is stored or cached. Nothing is downloaded. It is `None`
    /// for what is absent, damaged or not supported.
    pub fn of(model: impl AsRef<Path>) -> Option<Self> {
        let model = model.as_ref();
        let cached = || Some(stored_models().into_iter().find(|it| *model == it.name)?.path);
        let path = &source::local(model, Need::Any).ok()?.or_else(cached)?;
        let tensors = safetensors_entries(path, LORA_STEM).unwrap_or_default();
        let has_lora = tensors.iter().any(|it| it.name.contains(".lora"));
        if AdapterFiles::open(path).is_ok() {
            return Some(Self::Adapter);
        } else if has_lora {
            return Some(Self::DiffusionLora);
        } else if DiffusionModel::is_at(path) {
            return Some(Self::Diffusion);
        } else if let Ok(files) = AutoencoderFiles::open(path) {
            let is_alone = files.others.is_empty() && !path.join("vae").is_dir();
            return Some(if is_alone { Self::Autoencoder } else { Self::OtherDiffusion });
        }
        let files = ModelFiles::open(path).ok()?;
        if let ModelFiles::Gguf(gguf) = &files
            && matches!(gguf.metadata().get("general.architecture"), Ok(Some("clip")))
        {
            return Some(Self::Projector);
        }
        match Blueprint::read(&files, None) {
            _ if is_encoder(&files) => Some(Self::Encoder),
            Err(models::Error::DrafterAlone) => Some(Self::Drafter),
            blueprint => blueprint.ok().map(|_| Self::Language),
        }
    }
}

impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Language => "a language model",
            Self::Encoder => "an embedder or a reranker",
            Self::Diffusion => "a diffusion model",
            Self::Autoencoder => "an autoencoder",
            Self::OtherDiffusion => "a diffusion model that is not supported",
            Self::Adapter => "a LoRA adapter",
            Self::DiffusionLora => "a diffusion model's LoRA",
            Self::Projector => "a vision tower",
            Self::Drafter => "a drafter",
        })
    }
}
