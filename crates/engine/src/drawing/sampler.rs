//! Flow matching with Euler steps. Latents are a megabyte or two, so this part runs on the host.

use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::Image;
use quantmill_models::diffusion::{Denoiser, Pass, TextStream};

use crate::{Error, Result};

/// What stays the same from one step of a picture to the next. Latents are in rows, as the
/// transformer takes them.
pub struct Sampler<'a> {
    pub text: &'a TextStream,
    /// The negative prompt and the scale of guidance, if there is any.
    pub guidance: Option<(&'a TextStream, f32)>,
    /// The picture's grid of patches, then each reference's.
    pub grids: &'a [[usize; 2]],
    pub noise: &'a [f32],
    /// The latents of the picture to start from.
    pub original: Option<&'a [f32]>,
    /// For each row, how free it is to differ from the original, from 0 to 1.
    pub mask: Option<&'a [f32]>,
}

impl Sampler<'_> {
    /// The original with noise of this level, or the noise alone if there is no original.
    pub fn noised(&self, sigma: f32) -> Vec<f32> {
        let Some(original) = self.original else { return self.noise.into() };
        self.noise
            .iter()
            .zip(original)
            .map(|(noise, x)| sigma * noise + (1.0 - sigma) * x)
            .collect()
    }

    /// Takes the picture's rows from one noise level to the next. Those of the references, which
    /// follow them in `latents`, stay clean.
    pub fn step(
        &self,
        model: &mut Denoiser,
        latents: &mut [f32],
        [sigma, next]: [f32; 2],
    ) -> Result<()> {
        let mut predict = |text| model.velocity(Pass { text, grids: self.grids, latents, sigma });
        let mut velocity = predict(self.text)?;
        if let Some((negative, scale)) = self.guidance {
            for (guided, unguided) in velocity.iter_mut().zip(predict(negative)?) {
                *guided = unguided + scale * (*guided - unguided);
            }
        }
        // A fold, since `all` stops early and so is not vectorised.
        if !velocity.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(Error::ImageNotFinite);
        }
        latents.iter_mut().zip(velocity).for_each(|(x, velocity)| *x += (next - sigma) * velocity);
        if let Some(mask) = self.mask {
            let width = self.noise.len() / mask.len();
            for (at, (x, kept)) in latents.iter_mut().zip(self.noised(next)).enumerate() {
                *x = kept + mask[at / width] * (*x - kept);
            }
        }
        Ok(())
    }
}

/// The noise level before each step, and 0. Without a `shift`, it is FLUX.2's for this many patches.
pub fn schedule(steps: usize, shift: Option<f32>, patches: usize) -> Vec<f32> {
    let shift = shift.map_or_else(|| flux2_log_shift(steps, patches).exp(), f64::from);
    let unshifted = (0..=steps).map(|step| 1.0 - step as f64 / steps as f64);
    unshifted.map(|level| (shift * level / (1.0 + (shift - 1.0) * level)) as f32).collect()
}

/// The line between the values that were fitted for 10 steps and for 200.
fn flux2_log_shift(steps: usize, patches: usize) -> f64 {
    let for_10 = 8.738_095_24e-5 * patches as f64 + 1.898_333_33;
    let for_200 = 1.6927e-4 * patches as f64 + 0.456_666_66;
    if patches > 4300 {
        for_200
    } else {
        for_10 + (for_200 - for_10) * (steps as f64 - 10.0) / 190.0
    }
}

/// Makes one row of each square of `patch` latents, with the channels innermost.
pub fn pack(latents: Image, patch: usize) -> Result<Image> {
    if patch == 1 {
        return Ok(latents);
    }
    let ImageShape { height, width, channels } = latents.shape;
    let shape = ImageShape {
        height: height / patch,
        width: width / patch,
        channels: channels * patch * patch,
    };
    Ok(Image::from_fn(shape, |y, x, packed| {
        let within = packed / channels;
        latents.at(patch * y + within / patch, patch * x + within % patch, packed % channels)
    })?)
}

/// Undoes [`pack`].
pub fn unpack(rows: Image, patch: usize) -> Result<Image> {
    if patch == 1 {
        return Ok(rows);
    }
    let channels = rows.shape.channels / (patch * patch);
    let shape =
        ImageShape { height: rows.shape.height * patch, width: rows.shape.width * patch, channels };
    Ok(Image::from_fn(shape, |y, x, channel| {
        rows.at(y / patch, x / patch, (y % patch * patch + x % patch) * channels + channel)
    })?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_noise_levels_are_those_of_diffusers() {
        for (shift, patches, expected) in [
            (None, 4096, &[1.0, 0.9674, 0.9081, 0.7672, 0.0][..]),
            (None, 1024, &[1.0, 0.9581, 0.8840, 0.7175, 0.0]),
            (None, 6400, &[1.0, 0.8235, 0.0]),
            (Some(3.0), 4096, &[1.0, 0.9545, 0.9, 0.8333, 0.75, 0.6429, 0.5, 0.3, 0.0]),
        ] {
            let found = super::schedule(expected.len() - 1, shift, patches);
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?}");
        }
    }
}
