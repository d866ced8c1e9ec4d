//! Flow matching with Euler steps, on latents that stay on the device.
//!
//! Latents are in rows, as the transformer takes them. A number that changes from step to step is a
//! tensor with a scale for each column. The mask has a scale for each element instead, so the program
//! that applies it sees the whole picture as one row.

use std::sync::Arc;

use quantmill_graph::{
    self as graph, Batch, Builder, Device, Executable, ImageShape, Limits, Precision, Tensor,
    TensorSpec, Value,
};
use quantmill_models::autoencoder::Image;
use quantmill_models::diffusion::{Denoiser, Pass, PassTensors, TextStream};

use crate::{Error, Result};

/// What stays the same from one step of a picture to the next.
pub struct Picture<'a> {
    pub text: &'a TextStream,
    /// The negative prompt and the scale of guidance, if there is any.
    pub guidance: Option<(&'a TextStream, f32)>,
    /// The picture's grid of patches, then each reference's.
    pub grids: &'a [[usize; 2]],
    pub noise: &'a Image,
    /// The latents of the picture to start from.
    pub original: Option<&'a [f32]>,
    /// For each latent within a row, how free it is to differ from the original, from 0 to 1.
    pub mask: Option<&'a [f32]>,
    /// The rows of all references, which follow the picture's and stay clean.
    pub references: &'a [f32],
    /// What turns the transformer's prediction into the velocity.
    pub velocity_sign: f32,
}

/// A picture that is being denoised.
pub struct Sampler<'a> {
    picture: Picture<'a>,
    device: Arc<dyn Device>,
    latents: Tensor,
    /// A step's length, and the noise level after it.
    scales: [Tensor; 2],
    /// With guidance, it keeps the prompt's prediction while the negative prompt's is made.
    keep_prediction: Option<Elementwise>,
    /// The Euler step, and then the program that writes its result to `latents`.
    update: [Elementwise; 2],
}

/// A program between tensors.
struct Elementwise(Box<dyn Executable>, Batch);

impl Elementwise {
    fn new(device: &dyn Device, builder: Builder, rows: usize) -> Result<Self> {
        Ok(Self(device.compile(&builder.finish(), Limits::rows(rows))?, Batch::of_rows(rows)))
    }

    fn copy(device: &dyn Device, [from, to]: [&Tensor; 2], len: usize) -> Result<Self> {
        let mut builder = Builder::new(Precision::Exact);
        let values = builder.tensor_input(from, len)?;
        let copy = builder.add(values, values, 0.0)?;
        builder.store(copy, to)?;
        Self::new(device, builder, 1)
    }

    fn run(&mut self) -> Result<()> {
        Ok(self.0.run(&self.1, &[])?)
    }
}

impl Picture<'_> {
    /// The original with noise of this level, or the noise alone if there is no original.
    fn noised(&self, sigma: f32) -> Vec<f32> {
        let Some(original) = self.original else { return self.noise.values.clone() };
        let pairs = self.noise.values.iter().zip(original);
        pairs.map(|(noise, x)| sigma * noise + (1.0 - sigma) * x).collect()
    }
}

impl<'a> Sampler<'a> {
    /// Starts a picture at the noise level `sigma`.
    pub fn new(
        device: Arc<dyn Device>,
        PassTensors { latents, prediction }: PassTensors,
        picture: Picture<'a>,
        sigma: f32,
    ) -> Result<Self> {
        let start = [&picture.noised(sigma), picture.references].concat();
        device.write(&latents, 0, bytemuck::cast_slice(&start))?;
        let shape = picture.noise.shape;
        let (rows, width, len) = (shape.pixels(), shape.channels, shape.elements());
        let floats = |len| device.alloc(TensorSpec::floats(len));
        let (scales, stepped) = ([floats(width)?, floats(width)?], floats(len)?);

        let mut step = Builder::new(Precision::Exact);
        let mut velocity = step.tensor_input(&prediction, width)?;
        let mut keep_prediction = None;
        if let Some((_, scale)) = picture.guidance {
            let kept = floats(len)?;
            keep_prediction = Some(Elementwise::copy(device.as_ref(), [&prediction, &kept], len)?);
            let prompted = step.tensor_input(&kept, width)?;
            let difference = step.add(prompted, velocity, -1.0)?;
            velocity = step.add(velocity, difference, scale)?;
        }
        let current = step.tensor_input(&latents, width)?;
        let next = step.add_scaled(current, velocity, &scales[0])?;
        step.store(next, &stepped)?;

        let write_back = match picture.mask.zip(picture.original) {
            None => Elementwise::copy(device.as_ref(), [&stepped, &latents], len)?,
            Some((mask, original)) => {
                let noise = step.tensor_input(&device.upload(&picture.noise.values)?, width)?;
                let original = step.tensor_input(&device.upload(original)?, width)?;
                let (noised, kept) =
                    (blend(&mut step, [original, noise], &scales[1])?, floats(len)?);
                step.store(noised, &kept)?;

                let mask = mask.iter().flat_map(|&it| std::iter::repeat_n(it, len / mask.len()));
                let mut apply = Builder::new(Precision::Exact);
                let ends = [apply.tensor_input(&kept, len)?, apply.tensor_input(&stepped, len)?];
                let masked = blend(&mut apply, ends, &device.upload(&Vec::from_iter(mask))?)?;
                apply.store(masked, &latents)?;
                Elementwise::new(device.as_ref(), apply, 1)?
            }
        };
        let update = [Elementwise::new(device.as_ref(), step, rows)?, write_back];
        Ok(Self { picture, device, latents, scales, keep_prediction, update })
    }

    /// Takes the picture from one noise level to the next.
    pub fn step(&mut self, model: &mut Denoiser, [sigma, next]: [f32; 2]) -> Result<()> {
        let Picture { text, guidance, grids, velocity_sign, .. } = self.picture;
        for (tensor, scale) in self.scales.iter().zip([velocity_sign * (next - sigma), next]) {
            self.device.write(tensor, 0, bytemuck::cast_slice(&vec![scale; tensor.spec().len]))?;
        }
        model.predict(Pass { text, grids, sigma })?;
        if let Some(((negative, _), keep)) = guidance.zip(self.keep_prediction.as_mut()) {
            keep.run()?;
            model.predict(Pass { text: negative, grids, sigma })?;
        }
        self.update.iter_mut().try_for_each(Elementwise::run)
    }

    /// The picture's rows. A velocity that was not finite in any step shows in them.
    pub fn finish(self) -> Result<Image> {
        let shape = self.picture.noise.shape;
        let mut values = vec![0.0_f32; shape.elements()];
        self.device.read(&self.latents, 0, bytemuck::cast_slice_mut(&mut values))?;
        Some(Image { shape, values }).filter(Image::is_finite).ok_or(Error::ImageNotFinite)
    }
}

/// `from + weights * (to - from)`, with a weight for each column.
fn blend(builder: &mut Builder, [from, to]: [Value; 2], weights: &Tensor) -> graph::Result<Value> {
    let difference = builder.add(to, from, -1.0)?;
    builder.add_scaled(from, difference, weights)
}

/// The noise level before each step, and 0. Without a `shift`, it is FLUX.2's for this many patches.
///
/// The arithmetic is that of diffusers, in f32. A timestep becomes an angle of up to 1,000 radians, so
/// the last bit of a noise level can move the velocity by 1e-4.
pub fn schedule(steps: usize, shift: Option<f32>, patches: usize) -> Vec<f32> {
    let fitted = flux2_log_shift(steps, patches).exp() as f32;
    let shifted = |level: f32| match shift {
        Some(shift) => shift * level / (1.0 + (shift - 1.0) * level),
        None => fitted / (fitted + (1.0 / level - 1.0)),
    };
    (0..=steps).map(|step| shifted((1.0 - step as f64 / steps as f64) as f32)).collect()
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
        // Arithmetic in f64 would give the next f32.
        assert_eq!(super::schedule(2, None, 64), [1.0, 0.877_009_03, 0.0]);
    }
}
