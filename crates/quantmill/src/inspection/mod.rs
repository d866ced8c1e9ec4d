//! What a model's files hold, and the memory that it needs, without loading it.

mod formats;
mod kind;
mod language;
mod others;

use std::fmt;
use std::path::{Path, PathBuf};

use quantmill_files::{AdapterFiles, Entry, ModelFiles, safetensors_entries};
use quantmill_models::autoencoder::AutoencoderFiles;
use quantmill_models::diffusion::DiffusionModel;
use quantmill_models::encoder::is_encoder;
use serde_json::Value;

use self::kind::LORA_STEM;
pub use self::kind::ModelKind;
use crate::source::{self, Need};
use crate::{Device, ModelOptions, Observer, Result};

/// The files of a model of any kind. Their tensors can be listed even if it cannot be run.
pub struct Inspection {
    path: PathBuf,
    kind: Option<ModelKind>,
    /// Of a pipeline, those of its transformer.
    entries: Vec<Entry>,
}

/// What an [`Inspection`] has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// Labels with their facts, for people.
    pub facts: Vec<(&'static str, String)>,
    /// The object that `quantmill inspect --json` prints.
    pub json: String,
    /// Warnings about the files, which should be shown to the user.
    pub warnings: Vec<String>,
}

/// A description while it is being made.
struct Findings {
    facts: Vec<(&'static str, String)>,
    json: Value,
    warnings: Vec<String>,
}

impl Inspection {
    /// Opens a path or a hub id.
    pub fn open(model: impl AsRef<Path>, observer: &Observer) -> Result<Self> {
        let path = source::resolve(model.as_ref(), Need::Any, observer)?;
        let kind = ModelKind::of(&path);
        let entries = match kind {
            Some(ModelKind::Autoencoder | ModelKind::OtherDiffusion) => {
                AutoencoderFiles::open(&path)?.tensors.into_values().collect()
            }
            Some(ModelKind::Diffusion) => DiffusionModel::transformer_at(&path)?.1,
            Some(ModelKind::Adapter) => AdapterFiles::open(&path)?.entries,
            Some(ModelKind::DiffusionLora) => safetensors_entries(&path, LORA_STEM)?,
            _ => ModelFiles::open(&path)?.entries().into(),
        };
        Ok(Self { path, kind, entries })
    }

    /// Its kind, unless it is damaged or not supported.
    pub fn kind(&self) -> Option<ModelKind> {
        self.kind
    }

    /// A table of its tensors by format, with their bits per weight.
    pub fn tensors(&self) -> String {
        formats::table(&self.entries).0
    }

    /// Its architecture, and the memory that it needs under the context, quantisation, precision and
    /// cache type of `options`. With a `device`, a language model is placed too. To `verify` is to read
    /// every tensor, and to fail if a number is not finite or a hash does not match.
    pub fn describe(
        &self,
        device: Option<&Device>,
        options: &ModelOptions,
        verify: bool,
    ) -> Result<Description> {
        let mut found =
            Findings { facts: vec![], json: formats::table(&self.entries).1, warnings: vec![] };
        let files = ModelFiles::open(&self.path);
        if let (true, Ok(ModelFiles::Cmf(cmf))) = (verify, &files) {
            cmf.verify()?;
        }
        match self.kind {
            None | Some(ModelKind::Language | ModelKind::Encoder) => match files? {
                files if is_encoder(&files) => found.encoder(&files, options, verify)?,
                files => found.language_model(files, device, options, verify)?,
            },
            Some(kind) => {
                found.other(kind, &self.path)?;
                if verify {
                    found.check_finite(&self.entries)?;
                }
            }
        }
        let Findings { facts, mut json, warnings } = found;
        json["verified"] = verify.into();
        Ok(Description { facts, json: json.to_string(), warnings })
    }
}

impl fmt::Debug for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspection").field("path", &self.path).finish_non_exhaustive()
    }
}
