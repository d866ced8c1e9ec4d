//! Image files.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::jpeg::JpegEncoder;
use image::{ImageFormat, RgbImage, Rgba};
use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::Image;

use super::{ArrayFormat, ArrayMetadata, decoding, ending};
use crate::WrongUsage;
use crate::destination::Destination;
use crate::output::note;

const JPEG_QUALITY: u8 = 95;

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
    let file = decoding::open(path)
        .with_context(|| format!("cannot read {} as an image", path.display()))?;
    let [height, width] = [file.height(), file.width()].map(|side| side as usize);
    let mut image = Image::reserve(ImageShape { height, width, channels: 3 })?;
    let mut is_opaque = true;
    // A row at a time, so that there is no second copy of the whole in floats.
    for y in 0..file.height() {
        for &Rgba([colours @ .., alpha]) in
            file.crop_imm(0, y, file.width(), 1).into_rgba32f().pixels()
        {
            image.values.extend(colours.map(|colour| alpha * colour + (1.0 - alpha)));
            is_opaque &= alpha == 1.0;
        }
    }
    if !is_opaque {
        note("the image has transparent parts, which are laid over white");
    }
    Ok(image)
}

/// Maps a decoder's output, from -1 to 1, to the range from 0 to 1.
pub fn brightness(value: f32) -> f32 {
    (value / 2.0 + 0.5).clamp(0.0, 1.0)
}

/// What a decoder's result is written as.
#[derive(Clone, Copy)]
pub enum OutputFormat {
    Image(ImageFormat),
    /// The decoder's floats, neither rounded nor clamped.
    Floats(ArrayFormat),
}

impl OutputFormat {
    pub fn of(path: &Path) -> Result<Self> {
        Ok(match ending(path).as_str() {
            "png" => Self::Image(ImageFormat::Png),
            "jpg" | "jpeg" => Self::Image(ImageFormat::Jpeg),
            "webp" => Self::Image(ImageFormat::WebP),
            "npy" => Self::Floats(ArrayFormat::Npy),
            _ => bail!(WrongUsage(format!(
                "{} must end in .png, .jpg, .webp or .npy",
                path.display()
            ))),
        })
    }

    pub fn write(self, destination: &Destination, decoded: &Image) -> Result<()> {
        let format = match self {
            Self::Image(format) => format,
            Self::Floats(format) => {
                return format.write(destination, decoded, ArrayMetadata::default());
            }
        };
        let ImageShape { height, width, channels } = decoded.shape;
        ensure!(
            channels == 3,
            "the decoder makes {channels} channels, not RGB; write them as .npy"
        );
        let bytes = decoded.values.iter().map(|&value| (255.0 * brightness(value)).round() as u8);
        let image = RgbImage::from_raw(width as u32, height as u32, bytes.collect());
        let image = image.context("the image is incomplete")?;
        destination.write(|file| match format {
            ImageFormat::Jpeg => {
                Ok(image.write_with_encoder(JpegEncoder::new_with_quality(file, JPEG_QUALITY))?)
            }
            _ => Ok(image.write_to(file, format)?),
        })
    }
}
