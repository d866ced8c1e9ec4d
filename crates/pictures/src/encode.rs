//! Encodes RGB images.

use image::RgbImage;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::webp::WebPEncoder;

use crate::{Error, Result};

/// The text chunk in which Stable Diffusion's tools look for the settings of a picture.
const SETTINGS_CHUNK: &str = "parameters";

/// A kind of image file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// PNG.
    Png,
    /// JPEG with this quality, from 1 to 100.
    Jpeg(u8),
    /// Lossless WebP.
    WebP,
}

impl Encoding {
    /// The encoding that a file ending or an API names, in lower case.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "png" => Some(Self::Png),
            "jpg" | "jpeg" => Some(Self::Jpeg(95)),
            "webp" => Some(Self::WebP),
            _ => None,
        }
    }
}

/// The bytes of a file. Only a PNG keeps `settings`, which say how the image was generated.
pub fn encode(image: &RgbImage, encoding: Encoding, settings: Option<&str>) -> Result<Vec<u8>> {
    let mut file = vec![];
    match encoding {
        Encoding::Png => {
            png(image, settings, &mut file).map_err(|error| Error::Codec(error.to_string()))?
        }
        Encoding::Jpeg(quality) => {
            image.write_with_encoder(JpegEncoder::new_with_quality(&mut file, quality))?
        }
        Encoding::WebP => image.write_with_encoder(WebPEncoder::new_lossless(&mut file))?,
    }
    Ok(file)
}

fn png(
    image: &RgbImage,
    settings: Option<&str>,
    file: &mut Vec<u8>,
) -> std::result::Result<(), png::EncodingError> {
    let mut encoder = png::Encoder::new(file, image.width(), image.height());
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    match settings {
        // More tools read `tEXt`, but it holds only Latin-1.
        Some(text) if text.is_ascii() => {
            encoder.add_text_chunk(SETTINGS_CHUNK.into(), text.into())?
        }
        Some(text) => encoder.add_itxt_chunk(SETTINGS_CHUNK.into(), text.into())?,
        None => {}
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(image)?;
    writer.finish()
}
