//! Decides which space latents are in, from their file, the flags and the model, in that order.

use anyhow::{Result, bail, ensure};
use quantmill::internal::files::Space;
use quantmill::internal::models::autoencoder::{Autoencoder, LatentScaling, LatentSpace};

use crate::WrongUsage;
use crate::output::note;

#[derive(clap::Args)]
pub struct SpaceFlags {
    /// Latents are in the autoencoder's own space: no scaling, shift or packing
    #[arg(long, conflicts_with_all = ["latent_scale", "latent_shift"])]
    raw: bool,
    /// Use this scale instead of the model's: latent = (z - shift) * scale
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    latent_scale: Option<f32>,
    /// Use this shift instead of the model's
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    latent_shift: Option<f32>,
}

impl SpaceFlags {
    /// The space of the latents in a file. `recorded` is what the file says about it, if anything.
    pub fn of_file(&self, model: &Autoencoder, recorded: Option<Space>) -> Result<LatentSpace> {
        let space = match recorded {
            Some(Space::Raw) => self.unless_contradicted(model.raw_space())?,
            Some(Space::ComfyUi) => self.unless_contradicted(model.comfyui_space()?)?,
            Some(Space::Scaled { scale, shift }) => {
                self.unless_contradicted(model.latent_space()?.scaled(scale, shift))?
            }
            Some(Space::Version1) => self.applied_to(model.version1_space()?, model)?,
            None => self.applied_to(model.latent_space()?, model)?,
        };
        note(format_args!("latents: {space}"));
        Ok(space)
    }

    /// The space for a round trip. Any scale cancels out, so the user is never asked for one.
    pub fn of_round_trip(&self, model: &Autoencoder) -> Result<LatentSpace> {
        let mut space = model.latent_space()?;
        space.candidates = None;
        self.applied_to(space, model)
    }

    /// What a file is to record about latents in `space`, which came from these flags.
    pub fn to_record(&self, space: &LatentSpace) -> Space {
        if self.raw { Space::Raw } else { Space::Scaled { scale: space.scale, shift: space.shift } }
    }

    /// One of the model's spaces, as the flags change it.
    fn applied_to(&self, space: LatentSpace, model: &Autoencoder) -> Result<LatentSpace> {
        if self.raw {
            return Ok(model.raw_space());
        }
        let (scale, shift) = match space.candidates {
            Some(candidates) => self.require_scaling(candidates)?,
            None => {
                (self.latent_scale.unwrap_or(space.scale), self.latent_shift.unwrap_or(space.shift))
            }
        };
        ensure!(
            scale.is_normal() && shift.is_finite(),
            WrongUsage("the latent scale and shift must be finite, and the scale not 0".into())
        );
        Ok(space.scaled(scale, shift))
    }

    /// The scale and shift that the model's files lack. The shift may be left out if no candidate
    /// has one, or if the scale is a candidate's.
    fn require_scaling(&self, candidates: &[LatentScaling]) -> Result<(f32, f32)> {
        let named = candidates.iter().find(|it| Some(it.scale) == self.latent_scale);
        let unshifted = candidates.iter().all(|it| it.shift == 0.0).then_some(0.0);
        let shift = self.latent_shift.or(named.map(|it| it.shift)).or(unshifted);
        if let Some(both) = self.latent_scale.zip(shift) {
            return Ok(both);
        }
        let flag = if self.latent_scale.is_some() { "shift" } else { "scale" };
        let known: String = candidates.iter().map(|scaling| format!("\n  {scaling}")).collect();
        bail!(WrongUsage(format!(
            "without its config.json, this autoencoder does not say how its latents are scaled; \
             give --latent-{flag}, or --raw for no scaling{known}"
        )))
    }

    fn unless_contradicted(&self, recorded: LatentSpace) -> Result<LatentSpace> {
        let agrees = self.latent_scale.is_none_or(|scale| scale == recorded.scale)
            && self.latent_shift.is_none_or(|shift| shift == recorded.shift)
            && (!self.raw || recorded.is_raw());
        ensure!(
            agrees,
            WrongUsage(format!(
                "the file of latents fixes their space ({recorded}); leave out --raw, \
                 --latent-scale and --latent-shift"
            ))
        );
        Ok(recorded)
    }
}
