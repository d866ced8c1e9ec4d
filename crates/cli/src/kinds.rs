//! Tells what kind of model a path holds, and which command or flag takes it.

use std::path::Path;

use anyhow::{Error, anyhow};
use clap::ArgMatches;
use quantmill::internal::files::{AdapterFiles, ModelFiles, safetensors_entries};
use quantmill::internal::models::autoencoder::AutoencoderFiles;
use quantmill::internal::models::diffusion::DiffusionModel;
use quantmill::internal::models::encoder::is_encoder;
use quantmill::internal::models::{self, Blueprint};
use quantmill::source::{self, Need};
use quantmill::stores;

use self::Kind::{
    Adapter, Autoencoder, Diffusion, DiffusionLora, Drafter, Encoder, Language, Projector,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Language,
    Encoder,
    Diffusion,
    Autoencoder,
    Adapter,
    DiffusionLora,
    Projector,
    Drafter,
}

/// What diffusers calls the weights in a LoRA's folder.
pub const LORA_STEM: &str = "pytorch_lora_weights";

impl Kind {
    /// It is `None` for what is damaged or not supported.
    pub fn of(path: &Path) -> Option<Self> {
        let tensors = safetensors_entries(path, LORA_STEM).unwrap_or_default();
        let has_lora = tensors.iter().any(|it| it.name.contains(".lora"));
        if AdapterFiles::open(path).is_ok() {
            return Some(Adapter);
        } else if has_lora {
            return Some(DiffusionLora);
        } else if DiffusionModel::is_at(path) {
            return Some(Diffusion);
        } else if AutoencoderFiles::open(path).is_ok() {
            return Some(Autoencoder);
        }
        let files = ModelFiles::open(path).ok()?;
        if let ModelFiles::Gguf(gguf) = &files
            && matches!(gguf.metadata().get("general.architecture"), Ok(Some("clip")))
        {
            return Some(Projector);
        }
        match Blueprint::read(&files, None) {
            _ if is_encoder(&files) => Some(Encoder),
            Err(models::Error::DrafterAlone) => Some(Drafter),
            blueprint => blueprint.ok().map(|_| Language),
        }
    }

    /// What it is called, and the arguments that use the one called `name`.
    pub fn usage(self, name: &str) -> (&'static str, String) {
        match self {
            Language => ("a language model", format!("run {name}")),
            Encoder => ("an embedder or a reranker", format!("embed {name}")),
            Diffusion => ("a diffusion model", format!("draw {name} -p TEXT -o OUT")),
            Autoencoder => ("an autoencoder", format!("vae encode {name} IMAGE -o OUT")),
            Adapter => ("a LoRA adapter", format!("run MODEL --lora {name}")),
            DiffusionLora => ("a diffusion model's LoRA", format!("draw MODEL --lora {name}")),
            Projector => ("a vision tower", format!("run MODEL --mmproj {name} --image FILE")),
            Drafter => ("a drafter", format!("run MODEL --draft {name}")),
        }
    }
}

/// The kinds that an argument takes, by its command and its id. Others are not checked.
fn taken_by(command: &str, argument: &str) -> Option<&'static [Kind]> {
    Some(match (command, argument) {
        ("run" | "perplexity", "model") => &[Language],
        ("embed", "model") => &[Encoder],
        ("draw", "model") => &[Diffusion],
        ("bench", "model") => &[Language, Diffusion, Autoencoder],
        ("convert" | "tokenize", "model") => &[Language, Encoder, Drafter],
        ("serve", "models") => &[Language, Encoder, Diffusion],
        (_, "vae") => &[Autoencoder, Diffusion],
        (_, "text_encoder") => &[Language, Encoder, Diffusion],
        (_, "mmproj") => &[Projector, Language],
        (_, "draft") => &[Drafter, Language],
        _ => return None,
    })
}

/// The error for a command that was given the wrong kind of model, if it was. Telling the kind opens
/// the files several times, so this is only for a command that has failed.
pub fn misuse(matches: &ArgMatches) -> Option<Error> {
    let (command, arguments) = matches.subcommand()?;
    let arguments = arguments.subcommand().map_or(arguments, |(_, inner)| inner);
    arguments.ids().find_map(|id| {
        let taken = taken_by(command, id.as_str())?;
        arguments.get_raw(id.as_str())?.find_map(|given| {
            let name = given.to_string_lossy();
            let cached = || Some(stores::list().into_iter().find(|it| it.name == name)?.path);
            let path = source::local(Path::new(given), Need::Any).ok()?.or_else(cached)?;
            let kind = Kind::of(&path).filter(|kind| !taken.contains(kind))?;
            if kind == Autoencoder && holds_more_than_an_autoencoder(&path) {
                return None;
            }
            let (what, usage) = kind.usage(&name);
            Some(anyhow!("{name} is {what}; use it as in `quantmill {usage}`"))
        })
    })
}

/// A diffusion model that is not supported, such as SDXL, still has an autoencoder that is.
fn holds_more_than_an_autoencoder(path: &Path) -> bool {
    path.join("vae").is_dir() || AutoencoderFiles::open(path).is_ok_and(|it| !it.others.is_empty())
}
