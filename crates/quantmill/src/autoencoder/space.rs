//! Decides which space latents are in: by what they record, the options and the model, in that order.

use quantmill_models::autoencoder::{Autoencoder, LatentScaling, LatentSpace};

use crate::{AutoencoderOptions, Error, Result, Space};

impl AutoencoderOptions {
    /// The space of some latents. `recorded` is what they say about it, if anything.
    pub(super) fn space(
        &self,
        model: &Autoencoder,
        recorded: Option<Space>,
    ) -> Result<LatentSpace> {
        match recorded {
            Some(Space::Raw) => self.unless_contradicted(model.raw_space()),
            Some(Space::ComfyUi) => self.unless_contradicted(model.comfyui_space()?),
            Some(Space::Scaled { scale, shift }) => {
                self.unless_contradicted(model.latent_space()?.scaled(scale, shift))
            }
            Some(Space::Version1) => self.applied_to(model.version1_space()?, model),
            Some(other) => Err(Error::of_input(format!("the space {other:?} is not known"))),
            None => self.applied_to(model.latent_space()?, model),
        }
    }

    /// The space for a round trip. Any scale cancels out, so none has to be given.
    pub(super) fn space_of_round_trip(&self, model: &Autoencoder) -> Result<LatentSpace> {
        let mut space = model.latent_space()?;
        space.candidates = None;
        self.applied_to(space, model)
    }

    /// What latents record of a `space` that came from these options.
    pub(super) fn to_record(&self, space: &LatentSpace) -> Space {
        if self.raw { Space::Raw } else { Space::Scaled { scale: space.scale, shift: space.shift } }
    }

    /// One of the model's spaces, as the options change it.
    fn applied_to(&self, space: LatentSpace, model: &Autoencoder) -> Result<LatentSpace> {
        if self.raw {
            let is_alone = self.scale.is_none() && self.shift.is_none();
            Error::check_input(is_alone, || "raw latents have no scale and no shift".into())?;
            return Ok(model.raw_space());
        }
        let (scale, shift) = match space.candidates {
            Some(candidates) => self.require_scaling(candidates)?,
            None => (self.scale.unwrap_or(space.scale), self.shift.unwrap_or(space.shift)),
        };
        Error::check_input(scale.is_normal() && shift.is_finite(), || {
            "the latent scale and shift must be finite, and the scale not 0".into()
        })?;
        Ok(space.scaled(scale, shift))
    }

    /// The scale and shift that the model's files lack. The shift may be left out if no candidate
    /// has one, or if the scale is a candidate's.
    fn require_scaling(&self, candidates: &[LatentScaling]) -> Result<(f32, f32)> {
        let named = candidates.iter().find(|it| Some(it.scale) == self.scale);
        let unshifted = candidates.iter().all(|it| it.shift == 0.0).then_some(0.0);
        let shift = self.shift.or(named.map(|it| it.shift)).or(unshifted);
        if let Some(both) = self.scale.zip(shift) {
            return Ok(both);
        }
        let flag = if self.scale.is_some() { "shift" } else { "scale" };
        let known: String = candidates.iter().map(|scaling| format!("\n  {scaling}")).collect();
        Err(Error::of_input(format!(
            "without its config.json, this autoencoder does not say how its latents are scaled; \
             give --latent-{flag}, or --raw for no scaling{known}"
        )))
    }

    fn unless_contradicted(&self, recorded: LatentSpace) -> Result<LatentSpace> {
        let agrees = self.scale.is_none_or(|scale| scale == recorded.scale)
            && self.shift.is_none_or(|shift| shift == recorded.shift)
            && (!self.raw || recorded.is_raw());
        Error::check_input(agrees, || {
            format!(
                "the file of latents fixes their space ({recorded}); leave out --raw, \
                 --latent-scale and --latent-shift"
            )
        })?;
        Ok(recorded)
    }
}
