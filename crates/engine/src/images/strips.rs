//! Runs one block on an image that is too large for the device, with the same result as if it
//! fitted.
//!
//! Each layer runs on strips of whole rows that overlap by a halo. Rows near a cut see the wrong
//! border, and are dropped. Norms use the statistics of the whole image, from the host.

use quantmill_graph::{Batch, Builder, Filter, ImageShape, Limits, Rows};
use quantmill_models::autoencoder::{Block, ConvLayer, Image};
use rayon::prelude::*;

use super::{Runner, Stage};
use crate::Result;

/// One row would do for a 3x3 filter, but strips must start on even rows for a stride of 2.
const HALO: usize = 2;
const MIN_ROWS: usize = 2 * HALO + 2;

/// A residual block's input, and its shortcut convolution if it has one.
type Residual<'a> = (&'a Image, Option<&'a Filter>);

impl Runner {
    pub(super) fn run_in_strips(&self, block: &Block, input: &Image) -> Result<Image> {
        match block {
            Block::Plain(layer) => self.layer_in_strips(layer, input, None),
            Block::Residual { first, second, shortcut } => {
                let branch = self.layer_in_strips(first, input, None)?;
                self.layer_in_strips(second, &branch, Some((input, shortcut.as_ref())))
            }
            Block::Attention { .. } => {
                let ImageShape { height, width, .. } = input.shape;
                let what = format!("attention over {width}x{height} latents, which cannot be cut,");
                Err(self.does_not_fit(what, &self.stage(std::slice::from_ref(block), input.shape)?))
            }
        }
    }

    fn layer_in_strips(
        &self,
        layer: &ConvLayer,
        input: &Image,
        residual: Option<Residual>,
    ) -> Result<Image> {
        let height = input.shape.height;
        let (rows, stage) = self.tallest_strip(layer, input.shape, residual)?;
        let scaled = |row: usize| row * stage.output.height / rows;
        let mut output = Image::reserve(ImageShape { height: scaled(height), ..stage.output })?;
        let statistics = layer.groups().map(|groups| statistics(input, groups));
        let mut executable = self.network.device.compile(&stage.program, Limits::images(1))?;

        let (row_len, mut done) = (stage.output.width * stage.output.channels, 0_usize);
        while done < height {
            let first = done.saturating_sub(HALO).min(height - rows);
            let end = if first + rows == height { height } else { first + rows - HALO };
            let residual_rows = residual.map(|(image, _)| image.rows(first, rows));
            let inputs = [Some(input.rows(first, rows)), statistics.as_deref(), residual_rows];
            executable.run(&Batch::of_images(1), &Vec::from_iter(inputs.into_iter().flatten()))?;
            let kept = scaled(done - first) * row_len..scaled(end - first) * row_len;
            output.values.extend_from_slice(&executable.floats(0)[kept]);
            done = end;
        }
        Ok(output)
    }

    /// Finds the tallest strip that fits. All strips have that height so that one program serves
    /// them, and the last one starts early to end at the bottom of the image.
    fn tallest_strip(
        &self,
        layer: &ConvLayer,
        shape: ImageShape,
        residual: Option<Residual>,
    ) -> Result<(usize, Stage)> {
        let mut rows = shape.height;
        loop {
            let mut builder = Builder::new(self.network.precision);
            let strip = builder.image_input(ImageShape { height: rows, ..shape })?;
            let statistics = layer
                .groups()
                .map(|groups| builder.input_in(Rows::Images, 2 * groups))
                .transpose()?;
            let mut output = layer.build(&mut builder, strip, statistics)?;
            if let Some((image, shortcut)) = residual {
                let strip = builder.image_input(ImageShape { height: rows, ..image.shape })?;
                output = Block::join(&mut builder, strip, shortcut, output)?;
            }
            let stage = Stage::new(builder, output)?;
            if self.fits(&stage, 1) {
                return Ok((rows, stage));
            }
            if rows <= MIN_ROWS {
                return Err(
                    self.does_not_fit(format!("a strip of {}x{rows} pixels", shape.width), &stage)
                );
            }
            rows = (rows * 3 / 8 * 2).max(MIN_ROWS);
        }
    }
}

/// The mean and variance of each group. The sums are in f64 and relative to the group's first
/// value, which avoids cancellation when the mean is far larger than the spread. Rows are added in
/// order, so the result does not depend on the thread count.
fn statistics(image: &Image, groups: usize) -> Vec<f32> {
    let ImageShape { width, channels, .. } = image.shape;
    let size = channels / groups;
    let origin = |group: usize| f64::from(image.values[group * size]);
    let row_sums = image.values.par_chunks(width * channels).map(|row| {
        let mut sums = vec![[0.0; 2]; groups];
        for (members, group) in row.chunks(size).zip((0..groups).cycle()) {
            let differences = members.iter().map(|&value| f64::from(value) - origin(group));
            sums[group] =
                differences.fold(sums[group], |[sum, squares], it| [sum + it, squares + it * it]);
        }
        sums
    });
    let (row_sums, count): (Vec<_>, _) = (row_sums.collect(), (image.values.len() / groups) as f64);
    let moments = (0..groups).flat_map(|group| {
        let [mean, square] =
            [0, 1].map(|at| row_sums.iter().map(|row| row[group][at]).sum::<f64>() / count);
        [origin(group) + mean, (square - mean * mean).max(0.0)]
    });
    moments.map(|moment| moment as f32).collect()
}
