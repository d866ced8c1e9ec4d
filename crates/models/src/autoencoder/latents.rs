//! Between an autoencoder's own latents and those that its diffusion model works on.

use std::fmt;

use quantmill_graph::Grid;

use super::{Autoencoder, Family, Picture};
use crate::json::Object;
use crate::{Error, Result};

/// `latent = ((pack(z) - mean) / deviation - shift) * scale`
#[derive(Clone, Debug)]
pub struct LatentSpace {
    /// The last factor.
    pub scale: f32,
    /// Subtracted before it.
    pub shift: f32,
    /// If the files do not give those two: whose they are, and what else they could be.
    pub guess: Option<&'static str>,
    /// The side of the squares that are packed into channels.
    pub patch: usize,
    /// Channels before packing.
    channels: usize,
    /// The mean and deviation of each packed channel, if the model has them.
    statistics: Vec<(f32, f32)>,
}

impl Autoencoder {
    /// Its own space: no packing and no scaling.
    pub fn raw_space(&self) -> LatentSpace {
        let channels = self.latent_channels;
        LatentSpace { scale: 1.0, shift: 0.0, guess: None, patch: 1, channels, statistics: vec![] }
    }

    /// The space of its diffusion model.
    pub fn latent_space(&self) -> Result<LatentSpace> {
        let (keys, mut space) = (Object(&self.files.config), self.raw_space());
        let list = |name: &str| match self.files.tensors.get(name) {
            Some(tensor) => Ok(Some(tensor.decode()?)),
            None => keys.get::<Vec<f32>>(name),
        };
        let required = |name: &str| list(name)?.ok_or_else(|| Error::MissingTensor(name.into()));
        let (means, deviations) = match self.family {
            Family::Flux2 => {
                let epsilon = keys.get("batch_norm_eps")?.unwrap_or(1e-4_f32);
                let variances = required("bn.running_var")?;
                space.patch = 2;
                (
                    required("bn.running_mean")?,
                    variances.iter().map(|it| (it + epsilon).sqrt()).collect(),
                )
            }
            Family::MiniMaxH3 => (required("latents_mean")?, required("latents_std")?),
            Family::Kl => {
                (space.scale, space.shift, space.guess) = match keys.get("scaling_factor")? {
                    Some(scale) => (scale, keys.get("shift_factor")?.unwrap_or(0.0), None),
                    None => self.usual_scaling(),
                };
                (
                    list("latents_mean")?.unwrap_or_default(),
                    list("latents_std")?.unwrap_or_default(),
                )
            }
        };
        let (found, channels) = ([means.len(), deviations.len()], space.packed_channels());
        if found != [0; 2] && found != [channels; 2] {
            return Err(Error::Config(format!(
                "{channels} latent channels have {found:?} statistics"
            )));
        }
        space.statistics = means.into_iter().zip(deviations).collect();
        Ok(space)
    }

    /// Models with the same shapes have different scales, so this can only be a guess.
    fn usual_scaling(&self) -> (f32, f32, Option<&'static str>) {
        let has = |start: &str| self.files.others.iter().any(|name| name.starts_with(start));
        let (scale, shift, guess) = match self.latent_channels {
            4 if has("conditioner.embedders.") => (0.13025, 0.0, "SDXL's"),
            4 => (0.18215, 0.0, "SD 1.5's; SDXL has the scale 0.13025"),
            16 => (0.3611, 0.1159, "FLUX.1's; SD 3 has the scale 1.5305 and the shift 0.0609"),
            _ => (1.0, 0.0, "no scaling"),
        };
        (scale, shift, Some(guess))
    }
}

impl LatentSpace {
    /// The channels of its latents.
    pub fn packed_channels(&self) -> usize {
        self.channels * self.patch * self.patch
    }

    /// The latents for an encoder's result. They are the posterior's mean: nothing is sampled.
    pub fn latents_of(&self, moments: &Picture) -> Result<Picture> {
        let (Grid { height, width, .. }, patch) = (moments.grid, self.patch);
        let grid =
            Grid { height: height / patch, width: width / patch, channels: self.packed_channels() };
        Picture::from_fn(grid, |y, x, packed| {
            let (channel, dy, dx) =
                (packed / (patch * patch), packed / patch % patch, packed % patch);
            let (mean, deviation) = self.statistics_of(packed);
            let own = moments.at(patch * y + dy, patch * x + dx, channel);
            ((own - mean) / deviation - self.shift) * self.scale
        })
    }

    /// What the decoder takes for these latents.
    pub fn decoder_input(&self, latents: &Picture) -> Result<Picture> {
        let (Grid { height, width, channels: found }, patch) = (latents.grid, self.patch);
        let expected = self.packed_channels();
        if found != expected {
            let hint = if found == self.channels { "; these look like raw ones" } else { "" };
            let problem = format!("the latents have {found} channels instead of {expected}{hint}");
            return Err(Error::Picture(problem));
        }
        if !latents.values.iter().all(|value| value.is_finite()) {
            return Err(Error::Picture("the latents have numbers that are not finite".into()));
        }
        let grid = Grid { height: height * patch, width: width * patch, channels: self.channels };
        Picture::from_fn(grid, |y, x, channel| {
            let packed = (channel * patch + y % patch) * patch + x % patch;
            let (mean, deviation) = self.statistics_of(packed);
            (latents.at(y / patch, x / patch, packed) / self.scale + self.shift) * deviation + mean
        })
    }

    fn statistics_of(&self, packed: usize) -> (f32, f32) {
        self.statistics.get(packed).copied().unwrap_or((0.0, 1.0))
    }
}

impl fmt::Display for LatentSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} channels", self.packed_channels())?;
        if self.patch > 1 {
            write!(f, " packed {0}x{0}", self.patch)?;
        }
        if !self.statistics.is_empty() {
            write!(f, ", each normalised by the model's statistics")?;
        }
        write!(f, ", scale {}, shift {}", self.scale, self.shift)
    }
}
