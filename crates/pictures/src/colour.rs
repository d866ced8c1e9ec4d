//! Converts images to sRGB from their ICC profiles.

use image::{DynamicImage, GenericImageView, ImageBuffer, Pixel, RgbImage, Rgba};
use moxcms::{
    ColorProfile, DataColorSpace, Layout, TransferCharacteristics, TransformExecutor,
    TransformOptions,
};

use crate::Result;

pub struct Profile(ColorProfile);

impl Profile {
    /// A damaged profile is ignored with a warning, as image viewers ignore it too.
    pub fn parse(icc: Option<Vec<u8>>) -> Option<Self> {
        let parsed = ColorProfile::new_from_slice(&icc?).map(Self);
        parsed.map_err(|error| warn_of_ignored_profile(format_args!("is damaged ({error})"))).ok()
    }

    pub fn is_cmyk(&self) -> bool {
        self.0.color_space == DataColorSpace::Cmyk
    }

    /// The result has the image's own depth, so an sRGB profile leaves its samples as they are.
    pub fn to_srgb(&self, image: DynamicImage) -> Result<DynamicImage> {
        let is_grey = match self.0.color_space {
            DataColorSpace::Rgb => false,
            DataColorSpace::Gray if has_only_greys(&image) => true,
            // Converters often leave the old profile in place when they change the colour space.
            other => {
                warn_of_ignored_profile(format_args!(
                    "is for {other:?} pixels, unlike the image's"
                ));
                return Ok(image);
            }
        };
        let layout = if is_grey { Layout::GrayAlpha } else { Layout::Rgba };
        let (size, srgb) = ((image.width(), image.height()), ColorProfile::new_srgb());
        Ok(if image.color().bytes_per_pixel() == image.color().channel_count() {
            let transform = self.0.create_transform_8bit(layout, &srgb, Layout::Rgba, options());
            let samples = match is_grey {
                true => image.into_luma_alpha8().into_raw(),
                false => image.into_rgba8().into_raw(),
            };
            DynamicImage::ImageRgba8(apply(&*transform?, &samples, size)?)
        } else {
            let transform = self.0.create_transform_16bit(layout, &srgb, Layout::Rgba, options());
            let samples = match is_grey {
                true => image.into_luma_alpha16().into_raw(),
                false => image.into_rgba16().into_raw(),
            };
            DynamicImage::ImageRgba16(apply(&*transform?, &samples, size)?)
        })
    }

    /// `inks` has four samples a pixel, in which 255 is full coverage.
    pub fn cmyk_to_srgb(&self, inks: &[u8], size: (u32, u32)) -> Result<RgbImage> {
        // moxcms calls any four channels `Rgba`.
        let srgb = ColorProfile::new_srgb();
        let transform = self.0.create_transform_8bit(Layout::Rgba, &srgb, Layout::Rgb, options());
        let transform = transform?;
        let darkest: RgbImage = apply(&*transform, &[u8::MAX; 4], (1, 1))?;
        let levels = darkest[(0, 0)].0.map(black_point_compensation);
        let mut image: RgbImage = apply(&*transform, inks, size)?;
        for (sample, levels) in image.iter_mut().zip(levels.iter().cycle()) {
            *sample = levels[usize::from(*sample)];
        }
        Ok(image)
    }
}

/// Full CMYK ink is only a dark grey. As in Little CMS, linear light is stretched to make it black.
fn black_point_compensation(darkest: u8) -> [u8; 256] {
    /// L* = 50. No profile's black counts as lighter than this.
    const LIGHTEST_BLACK: f64 = 0.184;
    let curve = TransferCharacteristics::Srgb;
    let linear = |level: f64| curve.linearize(level / 255.0);
    let black = linear(darkest.into()).min(LIGHTEST_BLACK);
    std::array::from_fn(|level| {
        let stretched = (linear(level as f64) - black).max(0.0) / (1.0 - black);
        (255.0 * curve.gamma(stretched)).round() as u8
    })
}

fn options() -> TransformOptions {
    TransformOptions { prefer_fixed_point: false, ..TransformOptions::default() }
}

fn apply<P: Pixel<Subpixel: Default>>(
    transform: &dyn TransformExecutor<P::Subpixel>,
    samples: &[P::Subpixel],
    (width, height): (u32, u32),
) -> Result<ImageBuffer<P, Vec<P::Subpixel>>> {
    let mut converted = ImageBuffer::new(width, height);
    transform.transform(samples, &mut converted)?;
    Ok(converted)
}

/// WebP and palettes store a grey image as RGB, and lossy WebP tints it by a few levels.
fn has_only_greys(image: &DynamicImage) -> bool {
    image.pixels().all(|(_, _, Rgba([red, green, blue, _]))| {
        red.abs_diff(green).max(blue.abs_diff(green)) <= 4
    })
}

fn warn_of_ignored_profile(problem: std::fmt::Arguments) {
    log::warn!("the colour profile {problem}, so the image is taken as sRGB");
}
