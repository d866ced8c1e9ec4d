//! Picture files.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, Rgba};
use quantmill_graph::Grid;
use quantmill_models::autoencoder::Picture;

use super::{ArrayFormat, ending};
use crate::WrongUsage;
use crate::draft::write_whole;
use crate::output::note;

const JPEG_QUALITY: u8 = 95;
const MAX_PIXELS: u64 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn of(picture: &Picture) -> Self {
        Self { width: picture.grid.width, height: picture.grid.height }
    }

    pub fn crop(self, picture: &Picture) -> Result<Picture> {
        Ok(picture.region([0, 0], [self.height, self.width])?)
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

/// RGB from 0 to 1, upright, and over white where it is transparent.
pub fn read(path: &Path) -> Result<Picture> {
    let image =
        decode(path).with_context(|| format!("cannot read {} as a picture", path.display()))?;
    let [height, width] = [image.height(), image.width()].map(|side| side as usize);
    let mut picture = Picture::reserve(Grid { height, width, channels: 3 })?;
    let mut is_opaque = true;
    // A row at a time, so that there is no second copy of the whole in floats.
    for y in 0..image.height() {
        for &Rgba([colours @ .., alpha]) in
            image.crop_imm(0, y, image.width(), 1).into_rgba32f().pixels()
        {
            picture.values.extend(colours.map(|colour| alpha * colour + (1.0 - alpha)));
            is_opaque &= alpha == 1.0;
        }
    }
    if !is_opaque {
        note("the picture has transparent parts, which are laid over white");
    }
    Ok(picture)
}

fn decode(path: &Path) -> Result<DynamicImage> {
    let mut file = BufReader::new(File::open(path)?);
    quantmill_files::check_genuine(file.fill_buf()?)?;
    let mut decoder = ImageReader::new(file).with_guessed_format()?.into_decoder()?;
    // A small file can claim any size, so that is checked before its pixels are allocated.
    let ((width, height), side) = (decoder.dimensions(), Grid::MAX_SIDE);
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS && width.max(height) as usize <= side,
        "it is {width}x{height}, and the limit is {MAX_PIXELS} pixels and {side} along a side"
    );
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// From 0 to 1, for a decoder's value from -1 to 1.
pub fn brightness(value: f32) -> f32 {
    (value / 2.0 + 0.5).clamp(0.0, 1.0)
}

/// What a decoder's result is written as.
#[derive(Clone, Copy)]
pub enum PictureFormat {
    Image(ImageFormat),
    /// As it is: neither rounded nor clamped.
    Floats(ArrayFormat),
}

impl PictureFormat {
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

    pub fn write(self, path: &Path, decoded: &Picture) -> Result<()> {
        let format = match self {
            Self::Image(format) => format,
            Self::Floats(format) => return format.write(path, decoded, Size::of(decoded)),
        };
        let Grid { height, width, channels } = decoded.grid;
        ensure!(
            channels == 3,
            "the decoder makes {channels} channels, not RGB; write them as .npy"
        );
        let bytes = decoded.values.iter().map(|&value| (255.0 * brightness(value)).round() as u8);
        let image = RgbImage::from_raw(width as u32, height as u32, bytes.collect());
        let image = image.context("the picture is incomplete")?;
        write_whole(path, |file| match format {
            ImageFormat::Jpeg => {
                Ok(image.write_with_encoder(JpegEncoder::new_with_quality(file, JPEG_QUALITY))?)
            }
            _ => Ok(image.write_to(file, format)?),
        })
    }
}
