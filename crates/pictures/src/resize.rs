//! Resizes 8-bit images as torchvision does on a CPU, to the bit.
//!
//! Vision models were trained on that arithmetic: an antialiased filter in 16-bit fixed point, along
//! the rows and then down the columns, with a rounding to 8 bits after each pass.

use std::f64::consts::PI;

use image::RgbImage;

/// A resampling filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Catmull-Rom.
    Bicubic,
    /// Lanczos, with three lobes.
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// How the samples along one axis make those of the result.
struct Taps {
    /// For each new sample, the first old one that it reads, and the weights from there on.
    windows: Vec<(usize, Vec<i16>)>,
    /// The fractional bits of the weights.
    bits: u32,
}

impl Taps {
    fn new(from: usize, to: usize, filter: Filter) -> Self {
        let scale = from as f64 / to as f64;
        let (stretch, radius) = (scale.max(1.0), filter.radius() * scale.max(1.0));
        let windows = Vec::from_iter((0..to).map(|index| {
            let centre = scale * (index as f64 + 0.5);
            let [first, end] = [centre - radius, centre + radius].map(|it| (it + 0.5) as usize);
            let weight = |at: usize| filter.weight((at as f64 + 0.5 - centre) / stretch);
            let weights = Vec::from_iter((first..end.min(from)).map(weight));
            let sum: f64 = weights.iter().sum();
            (first, Vec::from_iter(weights.iter().map(|weight| weight / sum)))
        }));
        let largest = windows.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let bits = (0..22).find(|&bits| fixed(largest, bits + 1) > i16::MAX.into()).unwrap_or(22);
        let in_fixed_point = |(first, weights): (usize, Vec<f64>)| {
            (first, weights.into_iter().map(|weight| fixed(weight, bits) as i16).collect())
        };
        Self { windows: windows.into_iter().map(in_fixed_point).collect(), bits }
    }

    fn round(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.bits - 1))) >> self.bits).clamp(0, 255) as u8
    }

    fn along_rows(&self, samples: &[u8], width: usize) -> Vec<u8> {
        let rows = samples.as_chunks::<3>().0.chunks(width);
        let mut resized = Vec::with_capacity(3 * rows.len() * self.windows.len());
        for row in rows {
            for (first, weights) in &self.windows {
                let mut sums = [0; 3];
                for (pixel, &weight) in row[*first..].iter().zip(weights) {
                    (0..3).for_each(|at| sums[at] += i32::from(pixel[at]) * i32::from(weight));
                }
                resized.extend(sums.map(|sum| self.round(sum)));
            }
        }
        resized
    }

    fn down_columns(&self, samples: &[u8], width: usize) -> Vec<u8> {
        let mut sums = vec![0; 3 * width];
        let mut resized = Vec::with_capacity(sums.len() * self.windows.len());
        for (first, weights) in &self.windows {
            sums.fill(0);
            for (row, &weight) in samples.chunks(3 * width).skip(*first).zip(weights) {
                for (sum, &sample) in sums.iter_mut().zip(row) {
                    *sum += i32::from(sample) * i32::from(weight);
                }
            }
            resized.extend(sums.iter().map(|&sum| self.round(sum)));
        }
        resized
    }
}

/// The image at another size. Neither size may be empty.
pub fn resize(image: &RgbImage, [width, height]: [usize; 2], filter: Filter) -> RgbImage {
    let (old_width, old_height) = (image.width() as usize, image.height() as usize);
    let mut samples = match width == old_width {
        true => image.to_vec(),
        false => Taps::new(old_width, width, filter).along_rows(image, old_width),
    };
    if height != old_height {
        samples = Taps::new(old_height, height, filter).down_columns(&samples, width);
    }
    RgbImage::from_raw(width as u32, height as u32, samples).expect("each pixel has been written")
}
