//! The edges of int8 and int16 arithmetic.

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
        for format in [Format::Q4_K, Format::Q6_K, Format::Q8_0, Format::BF16, Format::F8_B128] {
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

/// An FP8 weight of these codes, with a scale of 1.
fn fp8(code_at: impl Fn(usize, usize) -> u8) -> Packed<'static> {
    let codes = (0..SHAPE.weights()).map(|at| code_at(at / SHAPE.columns, at % SHAPE.columns));
    Packed::new("w", Format::F8_E4M3, SHAPE, Vec::from_iter(codes)).unwrap()
}

#[test]
fn the_largest_fp8_weights_do_not_overflow() {
    let weight = fp8(|_, _| 0x7e);
    for device in paths(1) {
        let found = matmul(device.as_ref(), &weight, &[1.0; ROWS * SHAPE.columns]);
        let close = |found: &f32| (found / (448.0 * 256.0) - 1.0).abs() < 5e-4;
        assert!(found.iter().all(close), "{}", device.caps().path);
    }
}

#[test]
fn every_fp8_code_keeps_its_value_to_a_ten_thousandth_of_the_largest_in_its_row() {
    // Each row has every code up to its own largest, and the first has only subnormals.
    let weight = fp8(|row, column| {
        let code = column as u8;
        if code & 0x7f <= 8 * row as u8 + 6 { code } else { 0 }
    });
    let values = weight.decode();
    for device in paths(1) {
        for first in (0..SHAPE.columns).step_by(ROWS) {
            let column_of = |token: usize| (first + token) % SHAPE.columns;
            let mut input = [0.0; ROWS * SHAPE.columns];
            (0..ROWS).for_each(|token| input[token * SHAPE.columns + column_of(token)] = 1.0);
            for (at, found) in matmul(device.as_ref(), &weight, &input).iter().enumerate() {
                let row = &values[at % SHAPE.rows * SHAPE.columns..][..SHAPE.columns];
                let (expected, largest) = (row[column_of(at / SHAPE.rows)], row[8 * (at % 16) + 6]);
                let is_exact = expected == 0.0 || expected.abs() >= largest / 960.0;
                let bound = if is_exact { 1e-6 * expected.abs() } else { 1e-4 * largest };
                let path = &device.caps().path;
                assert!((found - expected).abs() <= bound, "{found} for {expected} on {path}");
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
