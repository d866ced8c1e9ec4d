//! Which command or flag takes each kind of model.

use std::path::Path;

use anyhow::{Error, anyhow};
use clap::ArgMatches;
use quantmill::ModelKind::{
    self, Adapter, Autoencoder, Diffusion, DiffusionLora, Drafter, Encoder, Language, Projector,
};

/// The command line that uses `model`, which is of this kind.
pub fn usage(kind: ModelKind, model: &Path) -> Option<String> {
    let name = model.display();
    let arguments = match kind {
        Language => format!("run {name}"),
        Encoder => format!("embed {name}"),
        Diffusion => format!("draw {name} -p TEXT -o OUT"),
        Autoencoder => format!("vae encode {name} IMAGE -o OUT"),
        Adapter => format!("run MODEL --lora {name}"),
        DiffusionLora => format!("draw MODEL --lora {name}"),
        Projector => format!("run MODEL --mmproj {name} --image FILE"),
        Drafter => format!("run MODEL --draft {name}"),
        _ => return None,
    };
    Some(format!("quantmill {arguments}"))
}

/// The kinds that an argument takes, by its command and its id. Others are not checked.
fn taken_by(command: &str, argument: &str) -> Option<&'static [ModelKind]> {
    Some(match (command, argument) {
        ("run" | "perplexity" | "tokenize", "model") => &[Language],
        ("embed", "model") => &[Encoder],
        ("draw", "model") => &[Diffusion],
        ("bench", "model") => &[Language, Diffusion, Autoencoder],
        ("convert", "model") => &[Language, Encoder, Drafter],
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
        arguments.get_raw(id.as_str())?.map(Path::new).find_map(|model| {
            let kind = ModelKind::of(model).filter(|kind| !taken.contains(kind))?;
            Some(anyhow!("{} is {kind}; use it as in `{}`", model.display(), usage(kind, model)?))
        })
    })
}
