//! Image files.

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::str::FromStr;

use anyhow::Result;
use quantmill::internal::engine::drawing::to_rgb;
use quantmill::internal::graph::ImageShape;
use quantmill::internal::models::autoencoder::Image;
use quantmill::internal::pictures::{Encoding, encode, has_transparency, over_white};

use super::{ArrayFormat, ArrayMetadata, ending};
use crate::destination::Destination;
use crate::output::note;
use crate::{WrongUsage, picture};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn of(image: &Image) -> Self {
        Self { width: image.shape.width, height: image.shape.height }
    }

    pub fn crop(self, image: &Image) -> Result<Image> {
        Ok(image.region([0, 0], [self.height, self.width])?)
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |digits: &str| digits.parse().ok().filter(|&side| side > 0);
        let sides = text.split_once('x').and_then(|(width, height)| side(width).zip(side(height)));
        sides.map(|(width, height)| Self { width, height }).ok_or("a size is like 640x480")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// Reads an image as sRGB from 0 to 1, with its EXIF orientation applied and transparency
/// composited over white.
pub fn read(path: &Path) -> Result<Image> {
    let file = picture::open(path)?;
    if has_transparency(&file) {
        note("the image has transparent parts, which are laid over white");
    }
    let [height, width] = [file.height(), file.width()].map(|side| side as usize);
    let shape = ImageShape { height, width, channels: 3 };
    Ok(Image { shape, values: over_white(&file).into_raw() })
}

/// Maps a decoder's output, from -1 to 1, to the range from 0 to 1.
pub fn brightness(value: f32) -> f32 {
    (value / 2.0 + 0.5).clamp(0.0, 1.0)
}

/// What a decoder's result is written as.
#[derive(Clone, Copy)]
pub enum OutputFormat {
    Image(Encoding),
    /// The decoder's floats, neither rounded nor clamped.
    Floats(ArrayFormat),
}

impl OutputFormat {
    pub fn of(path: &Path) -> Result<Self> {
        let ending = ending(path);
        let floats = (ending == "npy").then_some(Self::Floats(ArrayFormat::Npy));
        let problem = || format!("{} must end in .png, .jpg, .webp or .npy", path.display());
        Ok(Encoding::named(&ending).map(Self::Image).or(floats).ok_or(WrongUsage(problem()))?)
    }

    pub fn write(self, destination: &Destination, decoded: &Image) -> Result<()> {
        let encoding = match self {
            Self::Image(encoding) => encoding,
            Self::Floats(format) => {
                return format.write(destination, decoded, ArrayMetadata::default());
            }
        };
        let image = to_rgb(decoded)?;
        destination.write(|file| Ok(file.write_all(&encode(&image, encoding, None)?)?))
    }
}
