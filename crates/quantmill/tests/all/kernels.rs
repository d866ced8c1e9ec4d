//! The public kernels against arithmetic written out here.

use quantmill::{Builder, Device, ErrorKind, Experts, Format, Matrix, Precision, Shape, Tensor};
use quantmill_quant::Packed;

use crate::{ALL_DEVICES, assert_close, open};

pub fn floats(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

fn product(x: &[f32], weights: &[f32], columns: usize) -> Vec<f32> {
    let dot = |x: &[f32], row: &[f32]| x.iter().zip(row).map(|(x, weight)| x * weight).sum();
    x.chunks(columns).flat_map(|x| weights.chunks(columns).map(move |row| dot(x, row))).collect()
}

fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

/// A random matrix and its values.
fn random(device: &Device, format: Format, shape: Shape, seed: u64) -> (Matrix, Vec<f32>) {
    let packed = Packed::random(format, shape, seed).unwrap();
    let blocks = Packed::new("blocks", format, shape, packed.bytes()).unwrap();
    (Matrix::from_blocks(device, format, shape, blocks.bytes()).unwrap(), blocks.decode())
}

#[test]
fn host_and_resident_products_are_right_and_repeat_their_bits_for_any_batch() {
    for (id, backend) in ALL_DEVICES.iter() {
        let (device, caps) = (open(id), backend.caps());
        let tolerance = if caps.rounds_to_int8 { 3e-2 } else { 5e-3 };
        let (matrix, weights) = random(&device, Format::Q4_K, Shape::matrix(21, 256), 1);
        assert!(matrix.multiply(&[]).unwrap().is_empty());
        for rows in [1, 5, caps.step_tokens + 3, 2] {
            let x = floats(rows * 256, rows as u64);
            let (expected, what) = (product(&x, &weights, 256), format!("{rows} rows on {id}"));
            let y = matrix.multiply(&x).unwrap();
            assert_close(&y, &expected, tolerance, &what);
            assert_eq!(matrix.multiply(&x).unwrap(), y, "{what}");

            let [input, output] =
                [x.len(), y.len()].map(|len| Tensor::zeros(&device, len).unwrap());
            matrix.multiply_into(&input, &output).unwrap();
            input.write(&x).unwrap();
            matrix.multiply_into(&input, &output).unwrap();
            assert_close(&output.to_vec().unwrap(), &expected, tolerance, &what);
        }
    }
}

#[test]
fn int8_quants_keep_their_sign_and_their_scales_stay_f32() {
    let quants: Vec<i8> = [-128, -1, 127, 0, 1].into_iter().cycle().take(3 * 64).collect();
    // No f16 holds any of these.
    let scales = [1e-9, 1.0001e-9, -3e-10, 2e-9, 7e-10, 1.3e-9];
    let weights: Vec<_> =
        (0..).zip(&quants).map(|(at, &q)| scales[at / 32] * f32::from(q)).collect();
    for (id, _) in ALL_DEVICES.iter() {
        let (device, x) = (open(id), floats(2 * 64, 1));
        let matrix = Matrix::from_int8(&device, Shape::matrix(3, 64), &quants, &scales).unwrap();
        let expected = product(&x, &weights, 64);
        assert_close(&matrix.multiply(&x).unwrap(), &expected, 3e-2, id);

        let mut builder = Builder::with_precision(&device, Precision::Exact);
        let input = builder.input(64).unwrap();
        let y = builder.linear(input, &matrix, None).unwrap();
        builder.output(y).unwrap();
        assert_close(builder.compile(2).unwrap().run(2, &[&x]).unwrap()[0], &expected, 1e-5, id);
    }
}

#[test]
fn a_program_with_routed_and_shared_experts_is_built_once_and_replayed() -> quantmill::Result<()> {
    let (count, width, size) = (5, 32, 32 * 32);
    for (id, _) in ALL_DEVICES.iter() {
        let device = open(id);
        let (router, logit_weights) = random(&device, Format::F32, Shape::matrix(count, width), 1);
        let stack = Shape { stack: count, rows: width, columns: width };
        let [gate, up, down] = [2, 3, 4].map(|seed| random(&device, Format::Q8_0, stack, seed));
        let shared = random(&device, Format::Q4_0, Shape::matrix(width, width), 5);
        // This bias decides which experts are selected, and must not affect their routing weights.
        let bias = Tensor::from_slice(&device, &[0.0, 2.0, 0.0, 0.0, 4.0])?;
        let mut experts = Experts::new(&router, [&gate.0, &up.0, &down.0], 2);
        (experts.sigmoid, experts.renormalise, experts.scale) = (true, false, 2.5);
        experts.selection_bias = Some(&bias);

        let mut builder = Builder::with_precision(&device, Precision::Exact);
        let x = builder.input(width)?;
        let routed = builder.experts(x, &experts)?;
        let dense = builder.linear(x, &shared.0, None)?;
        let dense = builder.swiglu(dense, x)?;
        let y = builder.add(routed, dense)?;
        builder.output(y)?;
        let mut program = builder.compile(9)?;

        let expected_row = |x: &[f32]| {
            let logits = product(x, &logit_weights, width);
            let mut y = swiglu(&product(x, &shared.1, width), x);
            for expert in [1, 4] {
                let apply =
                    |x: &[f32], stack: &[f32]| product(x, &stack[expert * size..][..size], width);
                let terms = apply(&swiglu(&apply(x, &gate.1), &apply(x, &up.1)), &down.1);
                let share = 2.5 / (1.0 + (-logits[expert]).exp());
                y.iter_mut().zip(terms).for_each(|(y, term)| *y += share * term);
            }
            y
        };
        for rows in [9, 1, 4] {
            let x = floats(rows * width, rows as u64);
            let expected: Vec<_> = x.chunks(width).flat_map(expected_row).collect();
            assert_close(program.run(rows, &[&x])?[0], &expected, 1e-4, id);
        }
    }
    Ok(())
}

#[test]
fn misuse_is_an_error_of_its_own_kind() {
    use ErrorKind::{Input, RaggedBlock, TooLarge, WrongDevice};
    const WRONG: ErrorKind = ErrorKind::Shape;

    let (device, shape) = (open("cpu"), Shape::matrix(2, 32));
    let (matrix, _) = random(&device, Format::Q8_0, shape, 1);
    let (stack, _) = random(&device, Format::Q8_0, Shape { stack: 2, ..shape }, 1);
    let (square, _) = random(&device, Format::Q8_0, Shape::matrix(32, 32), 1);
    let [x, y] = [32, 2].map(|len| Tensor::zeros(&device, len).unwrap());
    let elsewhere = Tensor::zeros(&open("cpu"), 2).unwrap();
    let builder = || {
        let mut builder = Builder::new(&device);
        (builder.input(32).unwrap(), builder)
    };
    let program = || builder().1.compile(4).unwrap();
    let cases = [
        (Device::open("tpu").err(), Input),
        (Matrix::from_blocks(&device, Format::Q8_0, shape, &[0; 67]).err(), WRONG),
        (Matrix::from_blocks(&device, Format::Q4_K, shape, &[0; 144]).err(), RaggedBlock),
        (Matrix::from_blocks(&device, Format::F32, Shape::matrix(usize::MAX, 2), &[]).err(), WRONG),
        (Matrix::from_int8(&device, shape, &[0; 64], &[1.0]).err(), WRONG),
        (Matrix::from_int8(&device, Shape::matrix(1, 33), &[0; 33], &[1.0]).err(), RaggedBlock),
        (Matrix::quantise(&device, Format::Q4_0, shape, &[0.0; 63]).err(), WRONG),
        (Matrix::quantise(&device, Format::Q4_0, shape, &[f32::NAN; 64]).err(), Input),
        (Tensor::zeros(&device, 0).err(), WRONG),
        (Tensor::zeros(&device, usize::MAX).err(), TooLarge),
        (x.write(&[0.0; 31]).err(), WRONG),
        (matrix.multiply(&[0.0; 33]).err(), WRONG),
        (stack.multiply(&[0.0; 32]).err(), WRONG),
        (matrix.multiply_into(&x, &x).err(), WRONG),
        (square.multiply_into(&x, &x).err(), WRONG),
        (matrix.multiply_into(&y, &y).err(), WRONG),
        (matrix.multiply_into(&x, &elsewhere).err(), WrongDevice),
        (builder().1.linear(builder().0, &matrix, None).err(), Input),
        (builder().1.compile(usize::MAX).err(), TooLarge),
        (program().run(5, &[&[0.0; 160]]).err(), TooLarge),
        (program().run(2, &[&[0.0; 32]]).err(), WRONG),
        (program().run(1, &[]).err(), WRONG),
    ];
    for (index, (error, kind)) in cases.into_iter().enumerate() {
        assert_eq!(error.as_ref().map(|error| error.kind()), Some(kind), "case {index}: {error:?}");
    }
}
