//! Image autoencoders: `AutoencoderKL`, FLUX.2's, and the encoder of MiniMax-H3.
//!
//! Their depths and widths follow from their tensors, so a single file needs no configuration.

mod files;
mod image;
mod latents;
mod load;
mod network;

use quantmill_graph::PaddingMode;
use serde_json::json;

pub use files::AutoencoderFiles;
pub use image::Image;
pub use latents::{LatentScaling, LatentSpace};
pub use network::{Block, ConvLayer, GroupNormWeights, Network};

use crate::json::Object;
use crate::{Error, Result};

/// Which half of an autoencoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From an image to the mean and log-variance of its latents.
    Encode,
    /// From latents to an image.
    Decode,
}

/// The kinds of autoencoder, which differ in what surrounds their networks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoencoderKind {
    /// SD 1.5, SDXL, FLUX.1 and Z-Image.
    Kl,
    /// Its latents are packed in patches, and normalised by batch statistics.
    Flux2,
    /// A video model with reflection padding, which works in overlapping tiles.
    MiniMaxH3,
}

/// An autoencoder that is still in its files.
#[derive(Clone, Debug)]
pub struct Autoencoder {
    /// Its kind.
    pub family: AutoencoderKind,
    /// The downsampling factor: pixels for each latent, along one side.
    pub factor: usize,
    /// Channels of the latents, before any packing.
    pub latent_channels: usize,
    files: AutoencoderFiles,
    groups: usize,
    epsilon: f32,
}

impl Autoencoder {
    /// Detects the kind of autoencoder, and refuses options that are not supported.
    pub fn read(files: AutoencoderFiles) -> Result<Self> {
        let keys = Object(&files.config);
        let dims = |name: &str| files.tensors.get(name).map_or(&[][..], |entry| &entry.dims);
        let family = match keys.get::<String>("_class_name")?.as_deref() {
            Some("AutoencoderKL") => AutoencoderKind::Kl,
            Some("AutoencoderKLFlux2") => AutoencoderKind::Flux2,
            Some("AutoencoderKLMiniMaxH3" | "AutoencoderKLMiniMaxH3Image") => {
                AutoencoderKind::MiniMaxH3
            }
            Some(name) => {
                let known = "AutoencoderKL, AutoencoderKLFlux2, AutoencoderKLMiniMaxH3".into();
                return Err(Error::UnknownArchitecture { name: name.into(), known });
            }
            None if dims("encoder.conv_in.weight").len() == 5 => AutoencoderKind::MiniMaxH3,
            None if files.tensors.contains_key("bn.running_mean") => AutoencoderKind::Flux2,
            None => AutoencoderKind::Kl,
        };
        keys.insist("act_fn", json!("silu"))?;
        keys.insist("spatial_padding_mode", json!("reflect"))?;
        keys.insist("patch_size", json!([2, 2]))?;

        let count =
            |ending: &str| files.tensors.keys().filter(|name| name.ends_with(ending)).count();
        let halvings = count("downsamplers.0.conv.weight").max(count("upsamplers.0.conv.weight"));
        if halvings > 8 {
            return Err(Error::Config(format!("it halves an image {halvings} times")));
        }
        let strides: Option<Vec<usize>> = keys.get("spatial_downsample_factors")?;
        if let Some(strides) =
            strides.filter(|it| it.iter().filter(|&&by| by == 2).count() != halvings)
        {
            return Err(Error::unsupported("spatial_downsample_factors", format!("{strides:?}")));
        }
        let latent_channels =
            match (dims("encoder.conv_out.weight"), dims("decoder.conv_in.weight")) {
                ([moments @ 2..=65536, ..], _) => moments / 2,
                (_, [_, channels @ 1..=32768, ..]) => *channels,
                _ => return Err(Error::MissingTensor("encoder.conv_out.weight".into())),
            };
        let groups = keys.get("norm_num_groups")?.unwrap_or(32);
        let epsilon = keys.get("norm_eps")?.unwrap_or(1e-6);
        Ok(Self { family, factor: 1 << halvings, latent_channels, files, groups, epsilon })
    }

    /// Fails if it cannot work in this direction.
    pub fn check(&self, direction: Direction) -> Result<()> {
        if (self.family, direction) == (AutoencoderKind::MiniMaxH3, Direction::Decode) {
            return Err(Error::Image("MiniMax-H3 can only encode: its decoder is a ViT".into()));
        }
        Ok(())
    }

    /// The side of a tile and the minimum overlap between tiles, in pixels, if the model is defined
    /// on tiles.
    pub fn tiling(&self) -> Option<[usize; 2]> {
        (self.family == AutoencoderKind::MiniMaxH3).then_some([256, 64])
    }

    /// Turns RGB from 0 to 1 into the encoder's input. It normalises the pixels, and repeats the
    /// bottom and right edges up to a whole number of `patch` by `patch` latents.
    pub fn prepare(&self, pixels: &Image, patch: usize) -> Result<Image> {
        let (mean, deviation, min_side) = match self.family {
            // Reflection needs two latents along a side.
            AutoencoderKind::MiniMaxH3 => {
                ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], 2 * self.factor)
            }
            AutoencoderKind::Kl | AutoencoderKind::Flux2 => ([0.5; 3], [0.5; 3], 0),
        };
        let side = |side: usize| side.max(min_side).next_multiple_of(self.factor * patch);
        let mut padded =
            pixels.region([0, 0], [pixels.shape.height, pixels.shape.width].map(side))?;
        for (value, channel) in padded.values.iter_mut().zip((0..3).cycle()) {
            *value = (*value - mean[channel]) / deviation[channel];
        }
        Ok(padded)
    }

    fn padding_mode(&self) -> PaddingMode {
        if self.family == AutoencoderKind::MiniMaxH3 {
            PaddingMode::Reflect
        } else {
            PaddingMode::Zero
        }
    }
}
