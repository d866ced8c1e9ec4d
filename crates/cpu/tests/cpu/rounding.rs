//! The edges of int8 arithmetic.

use quantmill_graph::{Batch, Builder, Device, Limits, Precision, Projection};
use quantmill_quant::{Format, Packed, Shape};

use crate::paths;

const SHAPE: Shape = Shape { stack: 1, rows: 16, columns: 256 };

/// Enough rows for a whole tile of tokens and a remainder.
const ROWS: usize = 13;

fn matmul(device: &dyn Device, weight: &Packed, input: &[f32]) -> Vec<f32> {
    let projection = Projection::of(device.load(weight).unwrap());
    let mut builder = Builder::new(Precision::Fast);
    let rows = builder.input(SHAPE.columns).unwrap();
    let output = builder.linear(rows, &projection).unwrap();
    builder.output(output).unwrap();
    let mut executable = device.compile(&builder.finish(), Limits::rows(ROWS)).unwrap();
    executable.run(&Batch::of_rows(ROWS), &[input]).unwrap();
    executable.floats(0).into()
}

#[test]
fn the_highest_codes_times_full_scale_activations_do_not_overflow() {
    // One weight in each group takes the lowest level, which leaves the highest to the rest.
    let weights = (0..SHAPE.weights()).map(|at| if at % 16 == 0 { -1.0_f32 } else { 1.0 });
    let weights =
        Packed::new("w", Format::F32, SHAPE, Vec::from_iter(weights.flat_map(f32::to_le_bytes)));
    let (weights, paths) = (weights.unwrap(), paths(1));
    for &format in Format::ALL.iter().filter(|format| format.has_quantiser()) {
        let weight = weights.quantise(format).unwrap();
        let sum: f32 = weight.decode()[..SHAPE.columns].iter().sum();
        for (device, sign) in paths.iter().flat_map(|device| [(device, 1.0), (device, -1.0)]) {
            let found = matmul(device.as_ref(), &weight, &[sign; ROWS * SHAPE.columns]);
            let close = |found: &f32| (found / (sign * sum) - 1.0).abs() < 1e-4;
            assert!(found.iter().all(close), "{format} on {}", device.caps().path);
        }
    }
}

#[test]
fn an_activation_that_is_not_finite_spoils_its_own_row_and_no_other() {
    for device in paths(1) {
        for format in [Format::Q4_K, Format::Q6_K, Format::Q8_0, Format::BF16] {
            for non_finite in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let mut input = [0.5; ROWS * SHAPE.columns];
                input[SHAPE.columns + 19] = non_finite;
                let weight = Packed::random(format, SHAPE, 1).unwrap();
                for (at, found) in matmul(device.as_ref(), &weight, &input).iter().enumerate() {
                    assert_eq!(found.is_finite(), at / SHAPE.rows != 1, "{format}, {non_finite}");
                }
            }
        }
    }
}

#[test]
fn every_exponent_of_mxfp4_keeps_its_value() {
    let shape = Shape { rows: 256, ..SHAPE };
    // Each row has one exponent, and only its first weight is not zero.
    let mut blocks = vec![[0; 17]; shape.weights() / 32];
    for (row, exponent) in blocks.chunks_mut(SHAPE.columns / 32).zip(0..=u8::MAX) {
        (row[0][0], row[0][1]) = (exponent, 1);
    }
    let weight = Packed::new("w", Format::MXFP4, shape, blocks.concat()).unwrap();
    let expected = Vec::from_iter(weight.decode().into_iter().step_by(SHAPE.columns));
    for device in paths(1) {
        let mut builder = Builder::new(Precision::Exact);
        let rows = builder.embed(&device.load(&weight).unwrap(), 1.0).unwrap();
        builder.output(rows).unwrap();
        let mut executable = device.compile(&builder.finish(), Limits::rows(256)).unwrap();
        executable.run(&Batch { tokens: (0..256).collect(), ..Batch::default() }, &[]).unwrap();
        let found = executable.floats(0).iter().copied().step_by(SHAPE.columns);
        assert_eq!(Vec::from_iter(found), expected, "{}", device.caps().path);
    }
}
