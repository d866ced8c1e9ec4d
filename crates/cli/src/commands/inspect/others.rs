//! `inspect` for image models, and for the parts that go with another model.

use std::path::Path;

use anyhow::{Result, ensure};
use quantmill::internal::files::{AdapterFiles, Dtype, Entry, ModelFiles, safetensors_entries};
use quantmill::internal::models::autoencoder::{Autoencoder, AutoencoderFiles};
use quantmill::internal::models::diffusion::{DiffusionModel, Sizes};

use super::{Args, formats, print};
use crate::Common;
use crate::kinds::{Kind, LORA_STEM};

pub fn autoencoder(files: AutoencoderFiles, args: &Args, common: &Common) -> Result<()> {
    let (table, mut json) = formats(files.tensors.values());
    common.output.text(table)?;
    check_finite(files.tensors.values().filter(|_| args.verify))?;
    let model = Autoencoder::read(files)?;
    let (family, space) = (format!("{:?} autoencoder", model.family), model.latent_space()?);
    json["architecture"] = family.clone().into();
    json["latent_channels"] = space.packed_channels().into();
    json["verified"] = args.verify.into();
    let mut lines = vec![
        ("architecture", family),
        ("latents", space.to_string()),
        ("each covers", format!("{0}x{0} pixels", model.factor * space.patch)),
    ];
    lines.extend(space.candidates.unwrap_or_default().iter().map(|it| ("may be", it.to_string())));
    lines.extend(args.verify.then(|| ("verified", "all numbers are finite".into())));
    print(&lines, json, common)
}

/// Shows the tensors of what is at `path`, and how to use it. Of a pipeline, that is the transformer.
pub fn part(kind: Kind, path: &Path, args: &Args, common: &Common) -> Result<()> {
    let (what, usage) = kind.usage(&args.model.model);
    let name = what.split_once(' ').map_or(what, |(_article, name)| name);
    let mut lines = vec![("kind", name.to_owned())];
    let mut architecture = None;
    let entries = match kind {
        Kind::Diffusion => {
            let (transformer, entries) = DiffusionModel::transformer_at(path)?;
            let Sizes { width, depths: [double, single], .. } = transformer.sizes();
            architecture = Some(transformer.facts().name);
            lines.push(("architecture", transformer.facts().name.into()));
            lines.push(("layers", format!("{double} + {single}, {width} wide")));
            entries
        }
        Kind::Adapter => AdapterFiles::open(path)?.entries,
        Kind::DiffusionLora => safetensors_entries(path, LORA_STEM)?,
        _ => ModelFiles::open(path)?.entries().into(),
    };
    let (table, mut json) = formats(&entries);
    common.output.text(table)?;
    check_finite(entries.iter().filter(|_| args.verify))?;
    lines.push(("use", format!("quantmill {usage}")));
    lines.extend(args.verify.then(|| ("verified", "all numbers are finite".into())));
    json["kind"] = name.into();
    json["architecture"] = architecture.into();
    json["verified"] = args.verify.into();
    print(&lines, json, common)
}

fn check_finite<'a>(entries: impl Iterator<Item = &'a Entry>) -> Result<()> {
    for entry in entries.filter(|entry| !matches!(entry.dtype, Dtype::Other(_))) {
        let finite = entry.decode()?.iter().all(|number| number.is_finite());
        ensure!(finite, "tensor `{}` has a number that is not finite", entry.name);
    }
    Ok(())
}
