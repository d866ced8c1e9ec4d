//! Matmuls: every format, sizes on both sides of every tile size, and every fusion.

use quantmill_quant::{Format, Packed, Shape};

use super::harness::{Harness, row_length};
use super::{CaseList, Rounding};
use crate::{Activation, Batch, Limits, Projection, Result};

/// Token counts around the thresholds and tile sizes of all back ends.
const TOKEN_COUNTS: &[usize] = &[1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257];

/// One for each family of kernels: matvec, small batch, full tiles.
const FEW_COUNTS: &[usize] = &[1, 3, 12, 130];

pub fn cases(table: &mut CaseList) {
    for &format in Format::ALL {
        // An odd number of blocks, and rows that end inside a tile.
        let shape = Shape::matrix(75, row_length(format, 601));
        let is_sampled = Format::sampled().any(|sampled| sampled == format);
        let counts: &[usize] = if is_sampled { &[1, 7, 70] } else { &[1] };
        let body = move |harness: &mut Harness| matmul(harness, format, shape, counts, 1.0);
        let name = format!("linear/{format}/{shape}");
        match is_sampled {
            true => table.both(&name, Rounding::of(format), body),
            false => table.fast(&name, Rounding::of(format), body),
        }
    }
    let sized = [
        (Format::Q4_K, Shape::matrix(272, 1024), TOKEN_COUNTS),
        (Format::Q8_0, Shape::matrix(1, 32), FEW_COUNTS),
        (Format::Q5_0, Shape::matrix(576, 576), FEW_COUNTS),
        (Format::F32, Shape::matrix(3, 1), FEW_COUNTS),
        (Format::F16, Shape::matrix(130, 96), TOKEN_COUNTS),
        (Format::Q6_K, Shape::matrix(34, 14336), &[1, 3, 5, 6, 12, 130]),
        // Too long for all warps of a matvec to have room beside it.
        (Format::Q6_K, Shape::matrix(18, 32_768), &[1]),
        // Enough tiles for kernels that are only chosen when they fill a large GPU.
        (Format::Q6_K, Shape::matrix(4300, 256), &[260]),
        (Format::Q4_0, Shape::matrix(70_001, 32), &[1, 9]),
        // Where deterministic mode sums its K splits in series.
        (Format::Q4_0, Shape::matrix(4100, 1024), &[130]),
        // Too many bytes for a matvec to read once for each few rows.
        (Format::F32, Shape::matrix(530, 2080), &[9, 17, 33]),
        // A few more tiles than a large GPU has multiprocessors, which calls for stream-K.
        (Format::Q4_0, Shape::matrix(34_000, 1056), &[9]),
        // Where wider panels save a large GPU a wave of blocks.
        (Format::Q8_0, Shape::matrix(13_500, 32), &[520]),
        // Where it takes the widest panels.
        (Format::BF16, Shape::matrix(16_700, 96), &[900]),
        (Format::Q8_0, Shape::matrix(16_700, 96), &[900]),
        // K splits in series, for weights that need no dequantising.
        (Format::F16, Shape::matrix(4100, 1024), &[130]),
        // The most and the fewest zero points in a tile, with enough rows to be streamed.
        (Format::Z4F_G16, Shape::matrix(75, 160), &[70]),
        (Format::Z4_G64, Shape::matrix(75, 320), &[70]),
    ];
    for (format, shape, counts) in sized {
        let body = move |harness: &mut Harness| matmul(harness, format, shape, counts, 1.0);
        table.fast(&format!("linear/sizes/{format}/{shape}"), Rounding::of(format), body);
    }
    for (name, std_dev) in [("huge", 3e5), ("tiny", 1e-7), ("zero", 0.0)] {
        for format in [Format::Q4_K, Format::F16] {
            let shape = Shape::matrix(48, 512);
            let body =
                move |harness: &mut Harness| matmul(harness, format, shape, FEW_COUNTS, std_dev);
            table.fast(&format!("linear/{name}-input/{format}"), Rounding::of(format), body);
        }
    }
    for (format, size) in [
        (Format::F32, 1e-9),
        (Format::BF16, 1e-9),
        (Format::BF16, 1e6),
        (Format::MXFP4, 1e-9),
        (Format::MXFP4, 1e6),
        (Format::Q8_F32, 1e-9),
        (Format::Q8_2F, 1e-3),
        (Format::Q4_K, 3e4),
        (Format::Q6_K, 1e6),
    ] {
        let name = format!("linear/{}-weights/{format}", if size < 1.0 { "tiny" } else { "huge" });
        table
            .fast(&name, Rounding::of(format), move |harness| sized_weights(harness, format, size));
    }
    table.both("linear/int8-extremes", Rounding::Int8, int8_extremes);
    table.both("linear/resident", Rounding::Int8, tensor_to_tensor);
    for (name, outputs) in [
        ("three-formats", &[(Format::Q4_K, 300), (Format::Q8_2F, 64), (Format::Q6_K, 41)][..]),
        (
            "four-outputs",
            &[(Format::Q6_K, 384), (Format::Q4_K, 128), (Format::Q8_0, 48), (Format::F32, 2)],
        ),
        (
            "four-quantised",
            &[(Format::Q6_K, 96), (Format::Q4_K, 32), (Format::Q4_K, 6), (Format::Q8_0, 6)],
        ),
    ] {
        let body = move |harness: &mut Harness| separate_outputs(harness, outputs, 512, FEW_COUNTS);
        table.both(&format!("linear/fused/{name}"), Rounding::Int8, body);
    }
    // Rows so long that pairs of a matvec's blocks split K.
    table.fast("linear/fused/long-rows/two-formats", Rounding::Int8, |harness| {
        separate_outputs(harness, &[(Format::Q4_K, 70), (Format::Q8_2F, 64)], 4096, &[3, 7])
    });
    // Too many rows for a matvec, where the slower format gets more K splits.
    table.fast("linear/fused/uneven-splits", Rounding::Int8, |harness| {
        separate_outputs(harness, &[(Format::Q4_K, 2560), (Format::Q6_K, 500)], 4096, &[17])
    });
    table.fast("linear/fused/long-rows/feed-forward", Rounding::Int8, |harness| {
        let (width, formats) = (2048, [Format::Q4_0; 3]);
        sized_feed_forward(harness, formats, [width; 2], 1.0, Activation::Silu, &[5])
    });
    // A residual beside the widest panels, which leave it the fewest registers.
    table.fast("linear/fused/widest-panels/feed-forward", Rounding::Half, |harness| {
        sized_feed_forward(harness, [Format::BF16; 3], [16_700, 32], 1.0, Activation::Silu, &[900])
    });
    for (name, formats, std_dev) in [
        ("k-quants", [Format::Q4_K, Format::Q4_K, Format::Q6_K], 1.0),
        ("unlike-gate-and-up", [Format::Q8_0, Format::Q4_0, Format::Q5_1], 1.0),
        ("own-column-factors", [Format::Q8_2F; 3], 1.0),
        ("beyond-f16", [Format::BF16; 3], 1e3),
    ] {
        let body =
            move |harness: &mut Harness| feed_forward(harness, formats, std_dev, Activation::Silu);
        table.both(&format!("linear/fused/feed-forward/{name}"), Rounding::of(formats[0]), body);
    }
    // The first's gate has too short rows for split-K, and the second's takes it.
    for (width, hidden) in [(256, 2304), (768, 768)] {
        let steps = [(33, &[1.0][..]), (35, &[1.0, 1e4, 1e-3]), (130, &[1e-3, 1.0, 1e4, 200.0])];
        let body = move |harness: &mut Harness| two_feed_forwards(harness, width, hidden, &steps);
        table.fast(&format!("linear/fused/two-feed-forwards/{width}"), Rounding::Half, body);
    }
    // More rows than a large GPU runs blocks at once, so a block that rescales rows meets several.
    table.fast("linear/fused/two-feed-forwards/many-rows", Rounding::Half, |harness| {
        two_feed_forwards(harness, 32, 256, &[(1100, &[1.0, 1e4, 1e-3, 200.0, 1.0])])
    });
    // Gate and up are fused only if they have the same format.
    for (name, up) in [("fused", Format::F16), ("apart", Format::F32)] {
        let formats = [Format::F16, up, Format::F16];
        let body =
            move |harness: &mut Harness| feed_forward(harness, formats, 1.0, Activation::Gelu);
        table.both(&format!("linear/gelu/{name}"), Rounding::Half, body);
        // Large enough that both clamps often act.
        let body = move |harness: &mut Harness| {
            feed_forward(harness, formats, 5.0, Activation::ClampedSwiglu)
        };
        table.both(&format!("linear/clamped-swiglu/{name}"), Rounding::Half, body);
    }
    for (width, rows) in [(256, 70), (2816, 40), (5376, 20)] {
        let body =
            move |harness: &mut Harness| after_post_norm(harness, Shape::matrix(rows, width));
        table.both(&format!("linear/fused/post-norm/{width}"), Rounding::Int8, body);
    }
    table.fast("linear/capped", Rounding::None, |harness| {
        let mut builder = harness.builder();
        let input = builder.input(300)?;
        let output = builder.softcap(input, 30.0)?;
        builder.output(output)?;
        harness.map_rows(builder, &[1, 12], 40.0)
    });
}

/// Tests weights of magnitude `size`, alone and as the up projection beside a gate projection of
/// ordinary magnitude.
fn sized_weights(harness: &mut Harness, format: Format, size: f32) -> Result<()> {
    let shape = Shape::matrix(256, 256);
    let [gate, up] = [0.06, size].map(|std_dev| -> Result<_> {
        let floats = harness.floats(shape.weights(), std_dev);
        let weight = Packed::new("weight", Format::F32, shape, bytemuck::cast_slice(&floats))?;
        Ok(Projection::of(harness.device.load(&weight.quantise(format)?)?))
    });
    let (gate, up, mut builder) = (gate?, up?, harness.builder());
    let inputs = [builder.input(shape.columns)?, builder.input(shape.columns)?];
    let alone = builder.linear(inputs[0], &up)?;
    let (gate, up) = (builder.linear(inputs[1], &gate)?, builder.linear(inputs[1], &up)?);
    let gated = builder.gate(gate, up, Activation::Silu)?;
    builder.output(alone)?;
    builder.output(gated)?;
    let mut compiled = harness.compile(builder, Limits::rows(12))?;
    [1, 12].into_iter().try_for_each(|rows| {
        let input = harness.floats(rows * shape.columns, 1.0);
        harness.step(&mut compiled, &Batch::of_rows(rows), &[&input, &input])
    })
}

fn matmul(
    harness: &mut Harness,
    format: Format,
    shape: Shape,
    counts: &[usize],
    std_dev: f32,
) -> Result<()> {
    let projection = harness.projection(format, shape, false)?;
    let mut builder = harness.builder();
    let input = builder.input(shape.columns)?;
    let output = builder.linear(input, &projection)?;
    builder.output(output)?;
    harness.map_rows(builder, counts, std_dev)
}

/// Codes of -128, -1 and 127 against full-scale activations: int8 kernels that saturate, or that
/// negate -128, fail here.
fn int8_extremes(harness: &mut Harness) -> Result<()> {
    let shape = Shape::matrix(24, 128);
    let block = |code: i8| [0x00, 0x20].into_iter().chain([code as u8; 32]);
    let row = |row: usize| block([-128, -1, 127][row % 3]).cycle().take(34 * shape.columns / 32);
    let bytes: Vec<u8> = (0..shape.rows).flat_map(row).collect();
    let weight = harness.device.load(&Packed::new("extremes", Format::Q8_0, shape, bytes)?)?;
    let mut builder = harness.builder();
    let input = builder.input(shape.columns)?;
    let output = builder.linear(input, &Projection::of(weight))?;
    builder.output(output)?;
    let mut compiled = harness.compile(builder, Limits::rows(40))?;
    for rows in [1, 2, 40] {
        let sign = |at: usize| if at / shape.columns % 2 == 1 { 1.0 } else { -1.0 };
        let input: Vec<f32> = (0..rows * shape.columns).map(sign).collect();
        harness.step(&mut compiled, &Batch::of_rows(rows), &[&input])?;
    }
    Ok(())
}

/// From one tensor to another. Rows past the step's must stay as they were.
fn tensor_to_tensor(harness: &mut Harness) -> Result<()> {
    let (capacity, shape) = (21, Shape::matrix(50, 96));
    let projection = harness.projection(Format::Q8_0, shape, true)?;
    let source = harness.tensor(capacity * shape.columns, 1.0)?;
    let target = harness.tensor(capacity * shape.rows, 1.0)?;
    let mut builder = harness.builder();
    let input = builder.tensor_input(&source, shape.columns)?;
    let output = builder.linear(input, &projection)?;
    builder.store(output, &target)?;
    let mut compiled = harness.compile(builder, Limits::rows(64))?;
    for rows in [3, 11, capacity] {
        harness.step(&mut compiled, &Batch::of_rows(rows), &[])?;
        harness.observe(&target, shape.rows)?;
    }
    Ok(())
}

/// One projection of a normed input for each format and height.
fn separate_outputs(
    harness: &mut Harness,
    outputs: &[(Format, usize)],
    width: usize,
    counts: &[usize],
) -> Result<()> {
    let norm = harness.norm(width)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    for &(format, rows) in outputs {
        let projection = harness.projection(format, Shape::matrix(rows, width), rows != 64)?;
        let output = builder.linear(normed, &projection)?;
        builder.output(output)?;
    }
    harness.map_rows(builder, counts, 2e5)
}

/// Two of Gemma's post-norms, each followed by a linear op, with values beyond f16's range.
fn after_post_norm(harness: &mut Harness, shape: Shape) -> Result<()> {
    let (width, size) = (shape.columns, 3e5);
    let (post, pre) = (harness.scaled_norm(width, 2e5)?, harness.norm(width)?);
    let scale = harness.device.upload(&[0.37])?;
    let projection = harness.projection(Format::Q4_K, shape, true)?;
    let mut builder = harness.builder();
    let (base, branch) = (builder.input(width)?, builder.input(width)?);
    let first = builder.post_norm(base, branch, &post, None)?;
    let plain = builder.linear(first, &projection)?;
    let second = builder.post_norm(first, branch, &post, Some(&scale))?;
    let normed = builder.norm(second, &pre)?;
    let (gate, up) = (builder.linear(normed, &projection)?, builder.linear(normed, &projection)?);
    let gated = builder.gate(gate, up, Activation::Gelu)?;
    [plain, second, gated].into_iter().try_for_each(|value| builder.output(value).map(drop))?;
    let mut compiled = harness.compile(builder, Limits::rows(70))?;
    [1, 2, 3, 12, 70].into_iter().try_for_each(|rows| {
        let [base, branch] = [(); 2].map(|()| harness.floats(rows * width, size));
        harness.step(&mut compiled, &Batch::of_rows(rows), &[&base, &branch])
    })
}

/// Norm, gate, up, down and residual. `norm_scale` scales the norm weight, and so the hidden values
/// by its square.
fn feed_forward(
    harness: &mut Harness,
    formats: [Format; 3],
    norm_scale: f32,
    activation: Activation,
) -> Result<()> {
    let widths = [256, row_length(formats[2], 280)];
    sized_feed_forward(harness, formats, widths, norm_scale, activation, FEW_COUNTS)
}

fn sized_feed_forward(
    harness: &mut Harness,
    formats: [Format; 3],
    [width, hidden]: [usize; 2],
    norm_scale: f32,
    activation: Activation,
    counts: &[usize],
) -> Result<()> {
    let mut norm = harness.norm(width)?;
    norm.weight = harness.tensor(width, norm_scale)?;
    let gate = harness.projection(formats[0], Shape::matrix(hidden, width), true)?;
    let up = harness.projection(formats[1], Shape::matrix(hidden, width), false)?;
    let down = harness.projection(formats[2], Shape::matrix(width, hidden), true)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    let (gate, up) = (builder.linear(normed, &gate)?, builder.linear(normed, &up)?);
    let hidden = builder.gate(gate, up, activation)?;
    let branch = builder.linear(hidden, &down)?;
    let output = builder.add(input, branch, 0.5)?;
    builder.output(output)?;
    harness.map_rows(builder, counts, 0.3)
}

/// GEMMs too large for a matvec, each of which takes the result of the one before. Only the second
/// block has a norm, so some rows lie far above f16's range, some across its end, and others far
/// below it. A step is a number of rows, and the magnitudes that they take in turn.
fn two_feed_forwards(
    harness: &mut Harness,
    width: usize,
    hidden: usize,
    steps: &[(usize, &[f32])],
) -> Result<()> {
    let mut builder = harness.builder();
    let mut x = builder.input(width)?;
    for norm in [None, Some(harness.norm(width)?)] {
        let [gate, up, down] =
            [(hidden, width), (hidden, width), (width, hidden)].map(|(rows, columns)| {
                harness.projection(Format::F32, Shape::matrix(rows, columns), false)
            });
        let is_normed = norm.is_some();
        let normed = norm.map_or(Ok(x), |norm| builder.norm(x, &norm))?;
        let (gate, up) = (builder.linear(normed, &gate?)?, builder.linear(normed, &up?)?);
        let gated = builder.gate(gate, up, Activation::Silu)?;
        let branch = builder.linear(gated, &down?)?;
        // A tiny branch would vanish beside the residual.
        x = if is_normed { builder.add(x, branch, 0.5)? } else { branch };
        builder.output(x)?;
        // A back end must write all of this in f32 only if the next GEMM is not its one reader.
        if is_normed {
            builder.output(gated)?;
        }
    }
    let most_rows = steps.iter().map(|&(rows, _)| rows).max().unwrap_or(0);
    let mut compiled = harness.compile(builder, Limits::rows(most_rows))?;
    for &(rows, sizes) in steps {
        let sizes = sizes.iter().cycle().take(rows);
        let input = Vec::from_iter(sizes.flat_map(|&size| harness.floats(width, size)));
        harness.step(&mut compiled, &Batch::of_rows(rows), &[&input])?;
    }
    Ok(())
}
