//! Converts between an autoencoder's raw latents and the scaled ones that its diffusion model uses.

use std::fmt;

use quantmill_graph::ImageShape;

use super::{Autoencoder, AutoencoderKind, Image};
use crate::json::Object;
use crate::{Error, Result};

/// The scale and shift of a well-known diffusion model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentScaling {
    /// The diffusion model's name.
    pub model: &'static str,
    /// The scaling factor.
    pub scale: f32,
    /// Subtracted before scaling.
    pub shift: f32,
}

const SD: LatentScaling = LatentScaling { model: "SD 1.5 and 2", scale: 0.18215, shift: 0.0 };
const SDXL: LatentScaling = LatentScaling { model: "SDXL", scale: 0.13025, shift: 0.0 };
const FLUX: LatentScaling =
    LatentScaling { model: "FLUX.1 and Z-Image", scale: 0.3611, shift: 0.1159 };
const SD3: LatentScaling = LatentScaling { model: "SD 3", scale: 1.5305, shift: 0.0609 };

impl LatentScaling {
    pub(crate) const FLUX: Self = FLUX;
}

/// `latent = ((pack(z) - mean) / deviation - shift) * scale`
#[derive(Clone, Debug)]
pub struct LatentSpace {
    /// The scaling factor.
    pub scale: f32,
    /// Subtracted before scaling.
    pub shift: f32,
    /// The likely scalings, if the files give none. `scale` and `shift` are then 1 and 0.
    pub candidates: Option<&'static [LatentScaling]>,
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
        LatentSpace {
            scale: 1.0,
            shift: 0.0,
            candidates: None,
            patch: 1,
            channels,
            statistics: vec![],
        }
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
            AutoencoderKind::Flux2 => {
                let epsilon = keys.get("batch_norm_eps")?.unwrap_or(1e-4_f32);
                let variances = required("bn.running_var")?;
                space.patch = 2;
                (
                    required("bn.running_mean")?,
                    variances.iter().map(|it| (it + epsilon).sqrt()).collect(),
                )
            }
            AutoencoderKind::MiniMaxH3 => (required("latents_mean")?, required("latents_std")?),
            AutoencoderKind::Kl => {
                if self.files.config.is_null() {
                    match self.possible_scalings() {
                        [only] => space = space.scaled(only.scale, only.shift),
                        candidates => space.candidates = Some(candidates),
                    }
                } else {
                    // diffusers has the same defaults.
                    space.scale = keys.get("scaling_factor")?.unwrap_or(SD.scale);
                    space.shift = keys.get("shift_factor")?.unwrap_or(0.0);
                }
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

    /// The space of ComfyUI's latents. It scales inside its sampler, but counts FLUX.2's packing
    /// and batch norm as part of the autoencoder.
    pub fn comfyui_space(&self) -> Result<LatentSpace> {
        match self.family {
            AutoencoderKind::Kl => Ok(self.raw_space()),
            AutoencoderKind::Flux2 => self.latent_space(),
            AutoencoderKind::MiniMaxH3 => {
                Err(Error::Image("MiniMax-H3's latents have no .latent form".into()))
            }
        }
    }

    /// The space in which release 0.1.0 wrote latents by default. Where the files gave no scale it
    /// guessed, and its latents only decode with the same guess.
    pub fn version1_space(&self) -> Result<LatentSpace> {
        let space = self.latent_space()?;
        if self.family != AutoencoderKind::Kl || !self.files.config["scaling_factor"].is_null() {
            return Ok(space);
        }
        let is_sdxl = self.files.others.iter().any(|it| it.starts_with("conditioner.embedders."));
        Ok(match self.latent_channels {
            4 if is_sdxl => space.scaled(SDXL.scale, SDXL.shift),
            4 => space.scaled(SD.scale, SD.shift),
            16 => space.scaled(FLUX.scale, FLUX.shift),
            _ => space.scaled(1.0, 0.0),
        })
    }

    /// The scalings that this autoencoder may have. Autoencoders with the same shapes can have
    /// different ones, so only the other tensors of a whole checkpoint can narrow them down.
    fn possible_scalings(&self) -> &'static [LatentScaling] {
        let has = |part: &str| self.files.others.iter().any(|name| name.contains(part));
        match self.latent_channels {
            // Playground 2.5 and the x4 upscaler have SDXL's and SD 2's text encoders, but scales
            // of their own.
            4 if has("edm_mean") || has("low_scale_model.") => &[],
            4 if has("conditioner.embedders.") => &[SDXL],
            4 if has("cond_stage_model.") => &[SD],
            4 => &[SD, SDXL],
            16 if has("double_blocks.") => &[FLUX],
            16 if has("joint_blocks.") => &[SD3],
            16 => &[FLUX, SD3],
            _ => &[],
        }
    }
}

impl LatentSpace {
    /// The same, with this scale and shift.
    pub fn scaled(self, scale: f32, shift: f32) -> Self {
        Self { scale, shift, candidates: None, ..self }
    }

    /// Whether it leaves the autoencoder's own latents as they are.
    pub fn is_raw(&self) -> bool {
        (self.scale, self.shift, self.patch) == (1.0, 0.0, 1) && self.statistics.is_empty()
    }

    /// The channels of its latents.
    pub fn packed_channels(&self) -> usize {
        self.channels * self.patch * self.patch
    }

    /// The latents for an encoder's result. They are the posterior's mean: nothing is sampled.
    pub fn latents_of(&self, moments: &Image) -> Result<Image> {
        let (ImageShape { height, width, .. }, patch) = (moments.shape, self.patch);
        let shape = ImageShape {
            height: height / patch,
            width: width / patch,
            channels: self.packed_channels(),
        };
        Image::from_fn(shape, |y, x, packed| {
            let (channel, dy, dx) =
                (packed / (patch * patch), packed / patch % patch, packed % patch);
            let (mean, deviation) = self.statistics_of(packed);
            let own = moments.at(patch * y + dy, patch * x + dx, channel);
            ((own - mean) / deviation - self.shift) * self.scale
        })
    }

    /// The variance of the posterior around [`Self::latents_of`].
    pub fn variance_of(&self, moments: &Image) -> Result<Image> {
        let (mean, patch) = (self.latents_of(moments)?, self.patch);
        Image::from_fn(mean.shape, |y, x, packed| {
            let (channel, dy, dx) =
                (packed / (patch * patch), packed / patch % patch, packed % patch);
            let logarithm = moments.at(patch * y + dy, patch * x + dx, self.channels + channel);
            logarithm.clamp(-30.0, 20.0).exp() * (self.scale / self.statistics_of(packed).1).powi(2)
        })
    }

    /// What the decoder takes for these latents.
    pub fn decoder_input(&self, latents: &Image) -> Result<Image> {
        let (ImageShape { height, width, channels: found }, patch) = (latents.shape, self.patch);
        let expected = self.packed_channels();
        if found != expected {
            let hint = if found == self.channels { "; these look like raw ones" } else { "" };
            let problem = format!("the latents have {found} channels instead of {expected}{hint}");
            return Err(Error::Image(problem));
        }
        if !latents.values.iter().all(|value| value.is_finite()) {
            return Err(Error::Image("the latents have numbers that are not finite".into()));
        }
        let shape =
            ImageShape { height: height * patch, width: width * patch, channels: self.channels };
        Image::from_fn(shape, |y, x, channel| {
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
        match self.candidates {
            Some(_) => write!(f, ", with a scale that the file does not give"),
            None => write!(f, ", scale {}, shift {}", self.scale, self.shift),
        }
    }
}

impl fmt::Display for LatentScaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: scale {}, shift {}", self.model, self.scale, self.shift)
    }
}
