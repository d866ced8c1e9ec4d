//! Files with one array of floats, told apart by their endings.

use std::path::Path;

use anyhow::{Result, bail};
use quantmill_files::Latents;
use quantmill_graph::Grid;
use quantmill_models::autoencoder::Picture;
use quantmill_quant::Shape;

use super::{Size, ending};
use crate::WrongUsage;
use crate::draft::write_whole;

#[derive(Clone, Copy)]
pub enum ArrayFormat {
    Npy,
    /// Its metadata notes the picture's size before padding.
    Safetensors,
}

impl ArrayFormat {
    pub fn of(path: &Path) -> Result<Self> {
        match ending(path).as_str() {
            "npy" => Ok(Self::Npy),
            "safetensors" => Ok(Self::Safetensors),
            _ => bail!(WrongUsage(format!(
                "latents end in .npy or .safetensors, unlike {}",
                path.display()
            ))),
        }
    }

    pub fn write(self, path: &Path, array: &Picture, size: Size) -> Result<()> {
        let Grid { height, width, channels } = array.grid;
        let shape = Shape { stack: channels, rows: height, columns: width };
        let latents =
            Latents { shape, values: array.planes().collect(), size: Some(size.to_string()) };
        write_whole(path, |file| match self {
            Self::Npy => Ok(latents.write_npy(file)?),
            Self::Safetensors => Ok(latents.write_safetensors(file)?),
        })
    }

    /// The array, and the picture's size if the file notes it.
    pub fn read(self, path: &Path) -> Result<(Picture, Option<Size>)> {
        let Latents { shape, values, size } = match self {
            Self::Npy => Latents::read_npy(path),
            Self::Safetensors => Latents::read_safetensors(path),
        }?;
        let grid = Grid { height: shape.rows, width: shape.columns, channels: shape.stack };
        Ok((Picture::from_planes(grid, &values)?, size.and_then(|size| size.parse().ok())))
    }
}
