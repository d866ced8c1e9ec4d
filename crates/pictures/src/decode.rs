//! Decodes PNG, JPEG and WebP files to upright sRGB images.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::colour::Profile;
use crate::{Error, Result};

/// The most pixels in a file that a user of this computer names.
pub const MAX_PIXELS: u64 = 1 << 28;
pub const MAX_SIDE: u32 = 1 << 15;

/// Applies the file's EXIF orientation and colour profile. It refuses an image of more than
/// `max_pixels` before allocating it.
pub fn decode(file: &[u8], max_pixels: u64) -> Result<DynamicImage> {
    // A WebP file gives its length, which its decoder does not check.
    if let [b'R', b'I', b'F', b'F', a, b, c, d, ..] = *file
        && (file.len() as u64) < 8 + u64::from(u32::from_le_bytes([a, b, c, d]))
    {
        return Err(Error::CutShort);
    }
    let (mut image, orientation) = match image::guess_format(file)? {
        ImageFormat::Jpeg => jpeg(file, max_pixels)?,
        format => png_or_webp(file, format, max_pixels)?,
    };
    image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Ok(image)
}

fn png_or_webp(
    file: &[u8],
    format: ImageFormat,
    max_pixels: u64,
) -> Result<(DynamicImage, Option<Orientation>)> {
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder()?;
    check_size(decoder.dimensions(), max_pixels)?;
    let exif = if format == ImageFormat::Png { png_exif(file) } else { decoder.exif_metadata()? };
    let (exif, icc) = (exif.unwrap_or_default(), decoder.icc_profile()?);
    // libvips starts a WebP's chunk with the signature that it has in a JPEG.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    Ok((in_srgb(DynamicImage::from_decoder(decoder)?, Profile::parse(icc))?, orientation))
}

/// ImageMagick writes the chunk after the pixels, where the `image` crate does not look. Damage is left
/// for the decoding of the pixels to report.
fn png_exif(file: &[u8]) -> Option<Vec<u8>> {
    let mut reader = png::Decoder::new(Cursor::new(file)).read_info().ok()?;
    _ = reader.finish();
    reader.info().exif_metadata.as_deref().map(Vec::from)
}

/// Uses zune-jpeg directly, since the `image` crate's wrapper pads truncated files and hides CMYK
/// samples.
fn jpeg(file: &[u8], max_pixels: u64) -> Result<(DynamicImage, Option<Orientation>)> {
    let explain = |error: DecodeErrors| match error.is_recoverable_eof() {
        true => Error::CutShort,
        false => Error::Codec(error.to_string()),
    };
    // Strict mode refuses harmless oddities, such as padding between segments. Incremental mode
    // only makes an early end an error.
    let options = DecoderOptions::default().set_strict_mode(false);
    let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.set_incremental_mode(true);
    decoder.decode_headers().map_err(explain)?;

    let info = decoder.info().ok_or_else(|| Error::Codec("it has no frame header".into()))?;
    let (width, height) = check_size((info.width.into(), info.height.into()), max_pixels)?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let profile = Profile::parse(decoder.icc_profile());
    let cmyk = profile.as_ref().filter(|profile| profile.is_cmyk() && info.components == 4);
    let colours = match decoder.input_colorspace() {
        _ if cmyk.is_some() => ColorSpace::CMYK,
        Some(ColorSpace::Luma) => ColorSpace::Luma,
        _ => ColorSpace::RGB,
    };
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    let mut samples = decoder.decode().map_err(explain)?;

    let image = if let Some(profile) = cmyk {
        // JPEG files store inks inverted, as Photoshop does.
        samples.iter_mut().for_each(|sample| *sample = !*sample);
        profile.cmyk_to_srgb(&samples, (width, height))?.into()
    } else {
        let image = match colours {
            ColorSpace::Luma => GrayImage::from_raw(width, height, samples).map(Into::into),
            _ => RgbImage::from_raw(width, height, samples).map(Into::into),
        };
        in_srgb(image.ok_or(Error::CutShort)?, profile)?
    };
    Ok((image, orientation))
}

fn in_srgb(image: DynamicImage, profile: Option<Profile>) -> Result<DynamicImage> {
    match profile {
        Some(profile) => profile.to_srgb(image),
        None => Ok(image),
    }
}

/// A small file can claim any size, so that is checked before its pixels are allocated.
fn check_size((width, height): (u32, u32), max_pixels: u64) -> Result<(u32, u32)> {
    if u64::from(width) * u64::from(height) > max_pixels || width.max(height) > MAX_SIDE {
        return Err(Error::TooLarge { width, height, max_pixels });
    }
    Ok((width, height))
}
