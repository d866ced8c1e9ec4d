//! Runs blocks on an image that is too large for the device, with the same result as if it fitted.
//!
//! A run of blocks takes strips of whole rows that overlap by a halo. Rows near a cut see the wrong
//! border, and are dropped. A group norm needs the statistics of the whole image, so there is one
//! pass for each norm, from the run's input up to that norm, and a last one through all blocks.
//! That computes early layers many times, but no image within the run leaves the device.

use std::ops::Range;

use quantmill_graph::{
    Batch, Builder, Executable, ImageOp, ImageShape, Limits, Op, Rows, Tensor, TensorSpec, Value,
};
use quantmill_models::autoencoder::{Block, Image};

use super::{Runner, Stage};
use crate::Result;

/// Several blocks make one run only if its strips are at least this many halos tall, so that half of
/// the rows are kept.
const MIN_HALOS: usize = 4;

/// How the input of a run is cut. All strips have one height, so that one program serves them.
#[derive(Clone, Copy)]
struct Strips {
    rows: usize,
    halo: usize,
    /// Strips start on multiples of this many rows, which every stride divides.
    unit: usize,
}

/// The layers of a run as far as the statistics of their norms are known.
struct Pass {
    builder: Builder,
    input: Value,
    output: Value,
    /// The groups of the norm that it ends before, unless it is the last pass.
    groups: Option<usize>,
}

impl Strips {
    /// The first row of each strip, and the rows that it keeps, counted from there. The last one
    /// starts early, to end at the bottom of the image.
    fn of(self, height: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (Self { rows, halo, .. }, mut done) = (self, 0_usize);
        std::iter::from_fn(move || {
            let first = done.saturating_sub(halo).min(height - rows);
            let end = if first + rows == height { height } else { first + rows - halo };
            let kept = std::mem::replace(&mut done, end) - first..end - first;
            (!kept.is_empty()).then_some((first, kept))
        })
    }
}

impl Runner {
    /// Runs as many of `blocks` as is worthwhile, and returns their count with the result.
    pub(super) fn run_in_strips(&self, blocks: &[Block], input: &Image) -> Result<(usize, Image)> {
        let (count, strips) = self.longest_run(blocks, input.shape)?;
        let (shape, mut statistics) = (ImageShape { height: strips.rows, ..input.shape }, vec![]);
        loop {
            let pass = self.pass(&blocks[..count], shape, statistics.len())?;
            match pass.groups {
                Some(groups) => {
                    statistics.push(self.measure(pass, groups, strips, input, &statistics)?)
                }
                None => return Ok((count, self.collect(pass, strips, input, &statistics)?)),
            }
        }
    }

    /// The count of blocks in the next run, and its strips.
    fn longest_run(&self, blocks: &[Block], shape: ImageShape) -> Result<(usize, Strips)> {
        let uncut = blocks.iter().position(|it| it.layers().is_empty()).unwrap_or(blocks.len());
        if uncut == 0 {
            let ImageShape { height, width, .. } = shape;
            let what = format!("attention over {width}x{height} latents, which cannot be cut,");
            return Err(self.does_not_fit(what, &self.stage(&blocks[..1], shape)?));
        }
        let most = if self.recomputes { uncut } else { 1 };
        for count in (2..=most).rev() {
            // Blocks that have shrunk the image enough to fit whole are better run once.
            let last_input = self.stage(&blocks[..count - 1], shape)?.output;
            let is_shrunk = last_input.height < shape.height
                && self.fits(&self.stage(&blocks[count - 1..uncut], last_input)?, 1);
            if !is_shrunk
                && let Ok(strips) = self.tallest_strips(&blocks[..count], shape)
                && strips.rows >= shape.height.min(MIN_HALOS * strips.halo)
            {
                return Ok((count, strips));
            }
        }
        Ok((1, self.tallest_strips(&blocks[..1], shape)?))
    }

    /// The tallest strips with which every pass fits.
    fn tallest_strips(&self, blocks: &[Block], shape: ImageShape) -> Result<Strips> {
        let (halo, unit) = self.halo_and_unit(blocks, shape)?;
        let norms = blocks.iter().flat_map(Block::layers).filter_map(|it| it.groups()).count();
        let (least, mut rows) = (2 * halo + unit, shape.height);
        'heights: loop {
            for known in (0..=norms).rev() {
                let pass = self.pass(blocks, ImageShape { height: rows, ..shape }, known)?;
                let stage = Stage::new(pass.builder, pass.output)?;
                if self.fits(&stage, 1) {
                    continue;
                }
                if rows <= least {
                    let what = format!("a strip of {}x{rows} pixels", shape.width);
                    return Err(self.does_not_fit(what, &stage));
                }
                rows = (rows * 7 / 8 / unit * unit).max(least);
                continue 'heights;
            }
            return Ok(Strips { rows, halo, unit });
        }
    }

    /// How many rows of input on either side reach a row of output, and the product of the strides.
    fn halo_and_unit(&self, blocks: &[Block], shape: ImageShape) -> Result<(usize, usize)> {
        let program = self.stage(blocks, shape)?.program;
        let (mut halo, mut unit) = (0.0, 1);
        for op in program.ops() {
            let Op::Image(ImageOp::Convolution(op)) = op else { continue };
            let (window, height) = (op.filter.window, program.image_shape(op.input).height);
            let reach = window.padding[0].max(window.size - 1 - window.padding[0]);
            halo += (reach * shape.height) as f64 / (height << u8::from(window.upsample)) as f64;
            unit *= window.stride;
        }
        Ok(((halo.ceil() as usize).next_multiple_of(unit), unit))
    }

    /// The pass whose inputs are a strip, and then the statistics of the first `known` norms.
    fn pass(&self, blocks: &[Block], strip: ImageShape, mut known: usize) -> Result<Pass> {
        let mut builder = Builder::new(self.network.precision);
        let input = builder.image_input(strip)?;
        let mut output = input;
        for block in blocks {
            let block_input = output;
            for layer in block.layers() {
                let groups = layer.groups();
                if groups.is_some() && known == 0 {
                    return Ok(Pass { builder, input, output, groups });
                }
                known -= usize::from(groups.is_some());
                let statistics = groups.map(|groups| builder.input_in(Rows::Images, 2 * groups));
                output = layer.build(&mut builder, output, statistics.transpose()?)?;
            }
            if let Block::Residual { shortcut, .. } = block {
                output = Block::join(&mut builder, block_input, shortcut.as_ref(), output)?;
            }
        }
        Ok(Pass { builder, input, output, groups: None })
    }

    /// The mean and variance of each group of a pass's output. A strip's output stays in a tensor,
    /// which a second program reads as a batch of bands, so that those of the halo can be left out.
    fn measure(
        &self,
        Pass { mut builder, input: strip, output, .. }: Pass,
        groups: usize,
        strips: Strips,
        input: &Image,
        known: &[Vec<f32>],
    ) -> Result<Vec<f32>> {
        let (device, shape) = (&self.network.device, builder.image_shape(output)?);
        let tensor = device.alloc(TensorSpec::floats(shape.elements()))?;
        let mut layers = None;
        if output != strip {
            builder.store(output, &tensor)?;
            layers = Some(device.compile(&builder.finish(), Limits::images(1))?);
        }
        let bands = strips.rows / strips.unit;
        let mut of_bands = self.statistics_of_bands(&tensor, shape, bands, groups)?;
        let mut moments = vec![];
        for (first, kept) in strips.of(input.shape.height) {
            let rows = input.rows(first, strips.rows);
            match &mut layers {
                Some(layers) => run_strip(layers.as_mut(), rows, known)?,
                None => device.write(&tensor, 0, bytemuck::cast_slice(rows))?,
            }
            of_bands.run(&Batch::of_images(bands), &[])?;
            let [start, end] = [kept.start, kept.end].map(|row| row / strips.unit * 2 * groups);
            moments.extend_from_slice(&of_bands.floats(0)[start..end]);
        }
        Ok(merge(&moments, groups))
    }

    fn statistics_of_bands(
        &self,
        tensor: &Tensor,
        shape: ImageShape,
        bands: usize,
        groups: usize,
    ) -> Result<Box<dyn Executable>> {
        let mut builder = Builder::new(self.network.precision);
        let band = ImageShape { height: shape.height / bands, ..shape };
        let band = builder.image_tensor_input(tensor, band)?;
        let statistics = builder.statistics(band, groups)?;
        builder.output(statistics)?;
        Ok(self.network.device.compile(&builder.finish(), Limits::images(bands))?)
    }

    /// The output of the last pass.
    fn collect(
        &self,
        pass: Pass,
        strips: Strips,
        input: &Image,
        known: &[Vec<f32>],
    ) -> Result<Image> {
        let Stage { program, output: shape } = Stage::new(pass.builder, pass.output)?;
        let scaled = |row: usize| row * shape.height / strips.rows;
        let mut output =
            Image::reserve(ImageShape { height: scaled(input.shape.height), ..shape })?;
        let mut executable = self.network.device.compile(&program, Limits::images(1))?;
        for (first, kept) in strips.of(input.shape.height) {
            run_strip(executable.as_mut(), input.rows(first, strips.rows), known)?;
            let [start, end] =
                [kept.start, kept.end].map(|row| scaled(row) * shape.width * shape.channels);
            output.values.extend_from_slice(&executable.floats(0)[start..end]);
        }
        Ok(output)
    }
}

fn run_strip(executable: &mut dyn Executable, rows: &[f32], known: &[Vec<f32>]) -> Result<()> {
    let inputs = Vec::from_iter([rows].into_iter().chain(known.iter().map(Vec::as_slice)));
    Ok(executable.run(&Batch::of_images(1), &inputs)?)
}

/// The mean and variance of each group, from those of bands of one size.
fn merge(bands: &[f32], groups: usize) -> Vec<f32> {
    let pairs = bands.as_chunks::<2>().0;
    let count = (pairs.len() / groups) as f64;
    let moments = (0..groups).flat_map(|group| {
        let own = || pairs[group..].iter().step_by(groups).map(|pair| pair.map(f64::from));
        let mean = own().map(|[mean, _]| mean).sum::<f64>() / count;
        let squares = own().map(|[own_mean, variance]| variance + (own_mean - mean).powi(2));
        [mean, squares.sum::<f64>() / count]
    });
    moments.map(|moment| moment as f32).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use quantmill_cpu::Cpu;
    use quantmill_graph::Precision;
    use quantmill_models::autoencoder::{Autoencoder, AutoencoderFiles, Direction};

    use super::*;

    #[test]
    fn a_run_of_many_blocks_gives_the_result_of_the_whole_image() -> Result<()> {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cli/tests/fixtures/klein/vae");
        let model = Autoencoder::read(AutoencoderFiles::open(&path)?)?;
        for (direction, [height, width, channels]) in
            [(Direction::Decode, [83, 2, 8]), (Direction::Encode, [1000, 8, 3])]
        {
            // The vertical gradient makes each strip's statistics differ from the whole image's.
            let value =
                |y, x, channel| ((y * 7 + x * 3 + channel) as f32).sin() + y as f32 / height as f32;
            let input = Image::from_fn(ImageShape { height, width, channels }, value)?;
            let network = model.load(
                direction,
                Arc::new(Cpu::new(Some(std::num::NonZeroUsize::MIN))?),
                Precision::Exact,
            )?;
            let mut runner = Runner { recomputes: true, ..Runner::new(network, None) };
            let whole = runner.run_bounded(input.clone())?;
            runner.allow(runner.bytes_for_whole(input.shape)? / 2);

            let blocks = &runner.network.blocks;
            let (done, shape) = (runner.longest_stage(blocks, input.shape)?)
                .map_or((0, input.shape), |(count, stage)| (count, stage.output));
            let (count, strips) = runner.longest_run(&blocks[done..], shape)?;
            assert!(count > 2 && strips.of(shape.height).count() > 2, "{direction:?}: {count}");
            let found = runner.run_bounded(input)?;
            let errors = found.values.iter().zip(&whole.values).map(|(a, b)| (a - b).abs());
            assert!(
                found.shape == whole.shape && errors.clone().all(|it| it < 1e-4),
                "{direction:?}"
            );
        }
        Ok(())
    }
}
