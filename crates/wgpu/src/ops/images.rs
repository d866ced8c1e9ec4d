//! Ops on images, which are f32 in both precisions.

use std::ops::Range;

use quantmill_graph::{
    ConvWindow, ImageOp, ImageShape, NormActivation, Program, Residual, Result, Value,
};
use quantmill_quant::{Format, Shape};
use wgpu::Buffer;

use super::gemm::{Gemm, GemmWeight};
use super::matmul::padded_columns;
use super::{Lowering, THREADS};
use crate::launch::Launch;
use crate::layout::{Layout, TILE_ROWS};
use crate::weight::{DeviceWeight, Shard};

/// Pixels whose moments one thread takes.
const RUN_PIXELS: usize = 256;

/// The most scores that attention holds at once, in bytes.
const MAX_SCORE_BYTES: usize = 256 << 20;

impl Lowering<'_> {
    pub(super) fn image(&mut self, op: &ImageOp) -> Result<()> {
        match *op {
            ImageOp::Convolution(ref op) => self.convolution(op),
            ImageOp::Statistics { input, output } => self.statistics(input, output),
            ImageOp::Activate { input, ref activation, output } => {
                self.activate(input, activation, output)
            }
            ImageOp::Upsample { input, output } => {
                self.activate(input, &NormActivation::default(), output)
            }
            ImageOp::Add { first, second, output } => {
                self.add(second, Residual { base: first, scale: 1.0 }, output)
            }
            ImageOp::Attention { queries, keys, values, scale, output } => {
                self.image_attention([queries, keys, values], scale, output)
            }
        }
    }

    fn activate(&mut self, input: Value, activation: &NormActivation, output: Value) -> Result<()> {
        self.push(self.activation(
            input,
            activation,
            &self.value(output)?,
            self.program.image_shape(output),
        )?)
    }

    /// `to` may be twice as large as the input, and may have more channels, which are 0.
    pub(super) fn activation(
        &self,
        input: Value,
        activation: &NormActivation,
        output: &Buffer,
        to: ImageShape,
    ) -> Result<Launch> {
        let (from, start) = (self.program.image_shape(input), self.launch("image_map", THREADS));
        let launch = (self.with_input(start, &self.value(input)?, from.channels, None)?)
            .with("OUTPUT_COLUMNS", to.channels)
            .with("PIXELS", to.pixels())
            .with("WIDTH", to.width)
            .with("REPEAT", to.width / from.width)
            .with("SILU", activation.silu)
            .with("SCALE", 1.0)
            .bind("output", output)
            .groups((self.rows * to.pixels() * to.channels.div_ceil(4)).div_ceil(THREADS))
            .work(describe(to), 6 * self.rows * to.elements(), 0);
        let Some(norm) = &activation.norm else { return Ok(launch) };
        Ok((launch.with("GROUPS", self.width(norm.statistics) / 2))
            .with("GROUP_EPSILON", norm.epsilon)
            .bind("statistics", &self.value(norm.statistics)?)
            .bind("norm_weights", &self.device.buffer_of(&norm.weight)?)
            .bind("biases", &self.device.buffer_of(&norm.bias)?))
    }

    pub(super) fn statistics(&mut self, input: Value, output: Value) -> Result<()> {
        let (grid, groups) = (self.program.image_shape(input), self.width(output) / 2);
        let runs = grid.pixels().div_ceil(RUN_PIXELS);
        let count = self.rows * runs * grid.channels;
        let moments = self.temporary("moments", 2 * count)?;
        let of_runs = |launch: Launch| {
            (launch.with("CHANNELS", grid.channels).with("PIXELS", grid.pixels()))
                .with("RUNS", runs)
                .with("RUN_PIXELS", RUN_PIXELS)
                .bind("moments", &moments)
        };
        let first =
            of_runs(self.launch("group_norm_moments", THREADS)).bind("input", &self.value(input)?);
        self.push(first.groups(count.div_ceil(THREADS)).work(
            describe(grid),
            4 * self.rows * grid.elements(),
            0,
        ))?;
        let second = of_runs(self.reducing("group_norm_statistics", self.max_threads()))
            .with("GROUPS", groups);
        self.push(second.bind("output", &self.value(output)?).groups(self.rows * groups))
    }

    /// Attention over pixels, as two GEMMs per run of queries with an image's keys and values as
    /// their weights.
    fn image_attention(
        &mut self,
        [queries, keys, values]: [Value; 3],
        scale: f32,
        output: Value,
    ) -> Result<()> {
        let (grid, halves) = (self.program.image_shape(queries), self.coop_matrices().is_some());
        let (pixels, padded) = (grid.pixels(), padded_columns(grid.pixels()));
        let room = MAX_SCORE_BYTES.min(self.device.gpu.max_binding_bytes) / (4 * padded);
        let run = pixels.div_ceil(4).next_multiple_of(128).min(room).max(1);
        let scores = self.temporary("scores", run * pixels)?;
        let packed =
            self.temporary("packed activations", run * if halves { padded / 2 } else { padded })?;
        let row_factors = self.temporary("row factors", run)?;
        let softmax = (self.with_input(
            self.reducing("softmax", self.max_threads()),
            &scores,
            pixels,
            None,
        )?)
        .with("HALVES", halves)
        .with("PADDED_COLUMNS", padded)
        .with("FACTOR", Program::HALF_IMAGE_SCALE.recip())
        .bind("packed", &packed)
        .bind("row_factors", &row_factors);

        let queries = self.pack_images(queries, &NormActivation::default())?;
        let factor = scale / Program::HALF_IMAGE_SCALE;
        for image in (0..self.rows).map(|image| image * pixels..(image + 1) * pixels) {
            let scoring = self.image_as_weight(keys, &image, false, [&queries.buffer, &scores])?;
            let attending =
                self.image_as_weight(values, &image, true, [&packed, &self.value(output)?])?;
            for first in image.clone().step_by(run) {
                let rows = first..image.end.min(first + run);
                self.tiles(&scoring, rows.len(), |launch| {
                    queries
                        .as_input(launch, ConvWindow::same(1), grid, factor)
                        .with("OWN_OUTPUT", true)
                        .rows(&rows)
                })?;
                self.push(softmax.clone().groups(rows.len()).work(
                    pixels,
                    6 * rows.len() * pixels,
                    0,
                ))?;
                self.tiles(&attending, rows.len(), |launch| {
                    (launch.with("ROWS_EACH", pixels).with("OWN_INPUT", true).rows(&rows))
                        .bind("packed", &packed)
                        .bind("row_factors", &row_factors)
                })?;
            }
        }
        Ok(())
    }

    /// The GEMM from `input` to `output` whose weight is one of the images in `value`.
    fn image_as_weight(
        &mut self,
        value: Value,
        pixels: &Range<usize>,
        transposed: bool,
        [input, output]: [&Buffer; 2],
    ) -> Result<Gemm<'static>> {
        let channels = self.program.image_shape(value).channels;
        let (name, shape) = match transposed {
            false => ("an image's keys", Shape::matrix(pixels.len(), channels)),
            true => ("an image's values", Shape::matrix(channels, pixels.len())),
        };
        let format = if self.coop_matrices().is_some() { Format::F16 } else { Format::F32 };
        let layout = Layout::new(format, shape.columns);
        let words = shape.rows.div_ceil(TILE_ROWS) * layout.tile_words();
        let shard = Shard { buffer: self.temporary(name, words)?, rows: 0..shape.rows };
        let weight =
            DeviceWeight { format, layout, shape, prescale: 1.0, shards: vec![shard.clone()] };
        let launch = (self.launch("pack_image", THREADS).and(&weight.constants(&shard)))
            .with("CHANNELS", channels)
            .with("TRANSPOSED", transposed)
            .with("SCALE", Program::HALF_IMAGE_SCALE)
            .bind("input", &self.value(value)?)
            .bind("output", &shard.buffer)
            .rows(pixels)
            .groups(words.div_ceil(4 * THREADS));
        self.push(launch)?;
        let weights = GemmWeight::all_of(&weight, None, output);
        Ok(Gemm { weights, ..Gemm::of(input, shape.columns) })
    }
}

fn describe(grid: ImageShape) -> String {
    format!("{}x{}x{}", grid.height, grid.width, grid.channels)
}
