//! The description of an image model, or of a part that goes with another model.

use std::path::Path;

use anyhow::{Result, ensure};
use quantmill_files::{Dtype, Entry};
use quantmill_models::autoencoder::{Autoencoder, AutoencoderFiles};
use quantmill_models::diffusion::{DiffusionModel, Sizes};

use super::{Findings, ModelKind};

impl Findings {
    pub(super) fn other(&mut self, kind: ModelKind, path: &Path) -> Result<()> {
        if matches!(kind, ModelKind::Autoencoder | ModelKind::OtherDiffusion) {
            return self.autoencoder(&Autoencoder::read(AutoencoderFiles::open(path)?)?);
        }
        let (Self { facts, json, .. }, what) = (self, kind.to_string());
        let name = what.split_once(' ').map_or(&*what, |(_article, name)| name);
        facts.push(("kind", name.into()));
        json["kind"] = name.into();
        json["architecture"] = ().into();
        if kind == ModelKind::Diffusion {
            let (transformer, _) = DiffusionModel::transformer_at(path)?;
            let Sizes { width, depths: [double, single], .. } = transformer.sizes();
            json["architecture"] = transformer.facts().name.into();
            facts.push(("architecture", transformer.facts().name.into()));
            facts.push(("layers", format!("{double} + {single}, {width} wide")));
        }
        Ok(())
    }

    fn autoencoder(&mut self, model: &Autoencoder) -> Result<()> {
        let Self { facts, json, .. } = self;
        let (family, space) = (format!("{:?} autoencoder", model.family), model.latent_space()?);
        json["architecture"] = family.clone().into();
        json["latent_channels"] = space.packed_channels().into();
        facts.extend([
            ("architecture", family),
            ("latents", space.to_string()),
            ("each covers", format!("{0}x{0} pixels", model.factor * space.patch)),
        ]);
        facts.extend(
            space.candidates.unwrap_or_default().iter().map(|it| ("may be", it.to_string())),
        );
        Ok(())
    }

    pub(super) fn check_finite(&mut self, entries: &[Entry]) -> Result<()> {
        for entry in entries.iter().filter(|entry| !matches!(entry.dtype, Dtype::Other(_))) {
            let finite = entry.decode()?.iter().all(|number| number.is_finite());
            ensure!(finite, "tensor `{}` has a number that is not finite", entry.name);
        }
        self.facts.push(("verified", "all numbers are finite".into()));
        Ok(())
    }
}
