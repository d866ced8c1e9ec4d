//! Decodes PNG, JPEG and WebP files to upright sRGB images.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{
    DynamicImage, GrayImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage,
};
use quantmill_graph::ImageShape;
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::colour::Profile;

const MAX_PIXELS: u64 = 1 << 28;
const CUT_SHORT: &str = "the file is cut short; fetch or save it again";

pub fn open(path: &Path) -> Result<DynamicImage> {
    let mut file = BufReader::new(File::open(path)?);
    let (metadata, start) = (file.get_ref().metadata()?, file.fill_buf()?);
    quantmill_files::check_genuine(start)?;
    // A WebP file gives its length, which its decoder does not check.
    if let [b'R', b'I', b'F', b'F', a, b, c, d, ..] = *start
        && metadata.is_file()
    {
        ensure!(metadata.len() >= 8 + u64::from(u32::from_le_bytes([a, b, c, d])), CUT_SHORT);
    }
    let (mut image, orientation) = match image::guess_format(start)? {
        ImageFormat::Jpeg => jpeg(file)?,
        format => png_or_webp(file, format).map_err(|error| match error.downcast_ref() {
            Some(ImageError::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                anyhow!(CUT_SHORT)
            }
            _ => error,
        })?,
    };
    image.apply_orientation(orientation);
    Ok(image)
}

fn png_or_webp(file: BufReader<File>, format: ImageFormat) -> Result<(DynamicImage, Orientation)> {
    let mut decoder = ImageReader::with_format(file, format).into_decoder()?;
    check_size(decoder.dimensions())?;
    let (orientation, icc) = (decoder.orientation()?, decoder.icc_profile()?);
    Ok((in_srgb(DynamicImage::from_decoder(decoder)?, Profile::parse(icc))?, orientation))
}

/// Uses zune-jpeg directly, since the `image` crate's wrapper pads truncated files and hides CMYK
/// samples.
fn jpeg(mut file: impl Read) -> Result<(DynamicImage, Orientation)> {
    let explain = |error: DecodeErrors| match error.is_recoverable_eof() {
        true => anyhow!(CUT_SHORT),
        false => error.into(),
    };
    let mut bytes = vec![];
    file.read_to_end(&mut bytes)?;
    // Strict mode refuses harmless oddities, such as padding between segments. Incremental mode
    // only makes an early end an error.
    let options = DecoderOptions::default().set_strict_mode(false);
    let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(&bytes), options);
    decoder.set_incremental_mode(true);
    decoder.decode_headers().map_err(explain)?;

    let info = decoder.info().context("it has no frame header")?;
    let (width, height) = check_size((info.width.into(), info.height.into()))?;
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
        in_srgb(image.context(CUT_SHORT)?, profile)?
    };
    Ok((image, orientation.unwrap_or(Orientation::NoTransforms)))
}

fn in_srgb(image: DynamicImage, profile: Option<Profile>) -> Result<DynamicImage> {
    match profile {
        Some(profile) => profile.to_srgb(image),
        None => Ok(image),
    }
}

/// A small file can claim any size, so that is checked before its pixels are allocated.
fn check_size((width, height): (u32, u32)) -> Result<(u32, u32)> {
    let side = ImageShape::MAX_SIDE;
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS && width.max(height) as usize <= side,
        "it is {width}x{height}, and the limit is {MAX_PIXELS} pixels and {side} along a side"
    );
    Ok((width, height))
}
