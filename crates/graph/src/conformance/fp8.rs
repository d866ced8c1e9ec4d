//! Matmuls whose weights were made for FP8 activations.
//!
//! A device that rounds them gets the input as it is. Every other, such as the oracle, gets it already
//! rounded by the same rule. Rounding moves a result by five times the tolerance, so a device passes
//! only if it follows that rule.

use quantmill_quant::{Format, Packed, Shape};

use super::harness::{Harness, whole_blocks};
use super::{CaseList, Rounding};
use crate::{Activation, Batch, Limits, Norm, Projection, Result};

/// What follows the products.
#[derive(Clone, Copy)]
enum Epilogue {
    Separate,
    Gate,
    Add,
}

pub fn cases(table: &mut CaseList) {
    for format in [Format::F8_E4M3, Format::F8_B128] {
        for (name, epilogue, [rows, columns], tokens, std_dev) in [
            ("separate", Epilogue::Separate, [75, 601], 130, 3e5),
            ("gate", Epilogue::Gate, [40, 256], 65, 1.0),
            // A sum that is split over blocks, and one that is too wide for that.
            ("add", Epilogue::Add, [34, 4096], 70, 1e-3),
            ("add", Epilogue::Add, [4300, 128], 260, 1.0),
        ] {
            let shape = Shape::matrix(rows, whole_blocks(format, columns));
            let name = format!("linear/fp8-activations/{name}/{format}/{shape}");
            table.fast(&name, Rounding::Half, move |harness| {
                matmul(harness, format, shape, epilogue, tokens, std_dev)
            });
        }
        for columns in [256, 768] {
            let name = format!("linear/fp8-activations/after-a-gate/{format}/{columns}");
            let body = move |harness: &mut Harness| after_a_gate(harness, format, columns);
            table.fast(&name, Rounding::Half, body);
        }
    }
}

fn fp8_projection(harness: &mut Harness, format: Format, shape: Shape) -> Result<Projection> {
    let weight = Packed::random(format, shape, harness.rng.u64(..))?.with_fp8_activations(true);
    Ok(Projection::of(harness.device.load(&weight)?))
}

/// The elements of a row that share a scale.
fn group_of(format: Format, columns: usize) -> usize {
    if format == Format::F8_B128 { 128 } else { columns }
}

fn matmul(
    harness: &mut Harness,
    format: Format,
    shape: Shape,
    epilogue: Epilogue,
    tokens: usize,
    std_dev: f32,
) -> Result<()> {
    let mut projection = || fp8_projection(harness, format, shape);
    let (first, second) = (projection()?, projection()?);
    let mut builder = harness.builder();
    let (input, base) = (builder.input(shape.columns)?, builder.input(shape.rows)?);
    let outputs = match epilogue {
        Epilogue::Separate => vec![builder.linear(input, &first)?, builder.linear(input, &second)?],
        Epilogue::Gate => {
            // A norm that scales all of a row alike leaves its rounding as it is.
            let norm =
                Norm { weight: harness.device.upload(&vec![2.0; shape.columns])?, epsilon: 1e3 };
            let normed = builder.norm(input, &norm)?;
            let (gate, up) = (builder.linear(normed, &first)?, builder.linear(normed, &second)?);
            vec![builder.gate(gate, up, Activation::Silu)?]
        }
        Epilogue::Add => {
            let branch = builder.linear(input, &first)?;
            vec![builder.add(base, branch, 0.5)?]
        }
    };
    outputs.into_iter().try_for_each(|value| builder.output(value).map(drop))?;
    let mut compiled = harness.compile(builder, Limits::rows(tokens))?;
    let base = harness.floats(tokens * shape.rows, 0.1 * std_dev);
    let mut input = harness.floats(tokens * shape.columns, std_dev);
    if !harness.device.caps().rounds_to_fp8 {
        input.chunks_mut(group_of(format, shape.columns)).for_each(round_to_fp8);
    }
    harness.step(&mut compiled, &Batch::of_rows(tokens), &[&input, &base])
}

/// An input that another GEMM writes, and may hand on in f16. That GEMM only multiplies by 32, and
/// every device gets rounded values, so that no error of its own can turn a rounding. Rows lie
/// within f16's range, across each of its ends, and beyond them.
fn after_a_gate(harness: &mut Harness, format: Format, columns: usize) -> Result<()> {
    let square = Shape::matrix(columns, columns);
    let [gate, up] = [0.0_f32, 1.0].map(|diagonal| -> Result<_> {
        let mut floats = vec![0.0; square.weights()];
        floats.iter_mut().step_by(columns + 1).for_each(|it| *it = diagonal);
        let weight = Packed::new("diagonal", Format::F32, square, bytemuck::cast_slice(&floats))?;
        Ok(Projection::of(harness.device.load(&weight)?))
    });
    let gate = Projection { bias: Some(harness.device.upload(&vec![32.0; columns])?), ..gate? };
    let down = fp8_projection(harness, format, Shape::matrix(40, columns))?;
    let mut builder = harness.builder();
    let input = builder.input(columns)?;
    let (gate, up) = (builder.linear(input, &gate)?, builder.linear(input, &up?)?);
    let gated = builder.gate(gate, up, Activation::Silu)?;
    let output = builder.linear(gated, &down)?;
    builder.output(output)?;
    let rows = 150;
    let mut compiled = harness.compile(builder, Limits::rows(rows))?;
    let sizes = [1.0, 2e-6, 2e3, 1e-9, 1e6].into_iter().cycle().take(rows);
    let mut input = Vec::from_iter(sizes.flat_map(|size| harness.floats(columns, size)));
    input.chunks_mut(group_of(format, columns)).for_each(round_to_fp8);
    harness.step(&mut compiled, &Batch::of_rows(rows), &[&input])
}

/// Rounds each element to the nearest E4M3 value, under the scale that makes the largest 448.
fn round_to_fp8(group: &mut [f32]) {
    let up = 448.0 / group.iter().fold(0.0, |absmax, x| x.abs().max(absmax));
    for x in group {
        // E4M3 has three bits of mantissa, and is subnormal below 2^-6.
        let step = ((*x * up).abs().log2().floor().max(-6.0) - 3.0).exp2();
        *x = (*x * up / step).round_ties_even() * step / up;
    }
}
