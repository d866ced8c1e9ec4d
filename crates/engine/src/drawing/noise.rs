//! The noise of PyTorch's CPU generator, so that a seed means what it does in diffusers and ComfyUI.

use std::f32::consts::TAU;

use quantmill_graph::ImageShape;
use quantmill_models::autoencoder::Image;
use rand_mt::Mt;
use rayon::prelude::*;

use crate::Result;

/// PyTorch makes normal values in runs of this many.
const RUN: usize = 16;

/// A Mersenne Twister.
pub struct Generator(Mt);

impl Generator {
    /// Only the low 32 bits of a seed count.
    pub fn new(seed: u64) -> Self {
        Self(Mt::new(seed as u32))
    }

    /// `torch.randn(channels, height, width)`, for a multiple of 16 elements.
    pub fn normal(&mut self, shape: ImageShape) -> Result<Image> {
        let uniform = |_| (self.0.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32;
        let mut values = Vec::from_iter((0..shape.elements().next_multiple_of(RUN)).map(uniform));
        // Box-Muller, between the two halves of a run.
        values.par_chunks_mut(RUN).with_min_len(1 << 10).for_each(|run| {
            let (first, second) = run.split_at_mut(RUN / 2);
            for (first, second) in first.iter_mut().zip(second) {
                let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
                let (sine, cosine) = (TAU * *second).sin_cos();
                (*first, *second) = (radius * cosine, radius * sine);
            }
        });
        Ok(Image::from_planes(shape, &values)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_the_noise_of_pytorch() {
        let noise = Generator::new(42).normal(ImageShape { height: 4, width: 4, channels: 1 });
        let values = noise.unwrap().values;
        for (at, expected) in [(0, 1.9269), (1, 1.4873), (2, 0.9007), (8, -0.7521)] {
            assert!((values[at] - expected).abs() < 1e-4, "{at}: {}", values[at]);
        }
    }
}
