//! Files with one array of floats, told apart by their endings.

use std::path::Path;

use anyhow::{Result, bail};
use quantmill::internal::files::{Latents, Space};
use quantmill::internal::graph::ImageShape;
use quantmill::internal::models::autoencoder::Image;
use quantmill::internal::quant::Shape;

use super::{Size, ending};
use crate::WrongUsage;
use crate::destination::Destination;

#[derive(Clone, Copy, PartialEq)]
pub enum ArrayFormat {
    /// NumPy's format, which has no room for metadata.
    Npy,
    Safetensors,
    /// A safetensors file with ComfyUI's names, and in its space.
    ComfyUi,
}

/// What a file says about its array.
#[derive(Clone, Copy, Default)]
pub struct ArrayMetadata {
    /// The image's size before padding.
    pub size: Option<Size>,
    pub space: Option<Space>,
}

impl ArrayFormat {
    pub fn of(path: &Path) -> Result<Self> {
        match ending(path).as_str() {
            "npy" => Ok(Self::Npy),
            "safetensors" => Ok(Self::Safetensors),
            "latent" => Ok(Self::ComfyUi),
            _ => bail!(WrongUsage(format!(
                "latents end in .latent, .npy or .safetensors, unlike {}",
                path.display()
            ))),
        }
    }

    pub fn write(
        self,
        destination: &Destination,
        array: &Image,
        metadata: ArrayMetadata,
    ) -> Result<()> {
        let ImageShape { height, width, channels } = array.shape;
        let latents = Latents {
            shape: Shape { stack: channels, rows: height, columns: width },
            values: array.planes().collect(),
            size: metadata.size.map(|size| size.to_string()),
            space: metadata.space,
        };
        destination.write(|file| match self {
            Self::Npy => Ok(latents.write_npy(file)?),
            Self::Safetensors | Self::ComfyUi => Ok(latents.write_safetensors(file)?),
        })
    }

    pub fn read(self, path: &Path) -> Result<(Vec<Image>, ArrayMetadata)> {
        let Latents { shape, values, size, space } = match self {
            Self::Npy => Latents::read_npy(path),
            Self::Safetensors | Self::ComfyUi => Latents::read_safetensors(path),
        }?;
        let shape = ImageShape { height: shape.rows, width: shape.columns, channels: shape.stack };
        let metadata = ArrayMetadata { size: size.and_then(|size| size.parse().ok()), space };
        // This refuses an empty shape.
        Image::reserve(shape)?;
        let images =
            values.chunks(shape.elements()).map(|planes| Image::from_planes(shape, planes));
        Ok((images.collect::<Result<_, _>>()?, metadata))
    }
}
