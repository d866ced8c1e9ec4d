//! Picture files.

use std::fmt;
use std::io::Cursor;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use quantmill_graph::Grid;
use quantmill_models::autoencoder::Picture;

use super::{ArrayFormat, ending, write_file};
use crate::WrongUsage;
use crate::output::note;

const JPEG_QUALITY: u8 = 95;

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
    let rgba = image.into_rgba32f();
    if rgba.pixels().any(|pixel| pixel[3] < 1.0) {
        note("the picture has transparent parts, which are laid over white");
    }
    let grid = Grid { height: rgba.height() as usize, width: rgba.width() as usize, channels: 3 };
    Ok(Picture::from_fn(grid, |y, x, channel| {
        let pixel = rgba.get_pixel(x as u32, y as u32);
        pixel[3] * pixel[channel] + (1.0 - pixel[3])
    })?)
}

fn decode(path: &Path) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    // A small file can claim any size, so that is checked before its pixels are allocated.
    let (width, height) = decoder.dimensions();
    ensure!(u64::from(width) * u64::from(height) <= 1 << 28, "{width}x{height} is too large");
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
        let (image, mut file) = (image.context("the picture is incomplete")?, Cursor::new(vec![]));
        match format {
            ImageFormat::Jpeg => {
                image.write_with_encoder(JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY))
            }
            _ => image.write_to(&mut file, format),
        }?;
        write_file(path, file.get_ref())
    }
}
