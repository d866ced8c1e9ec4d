//! Times a quantised product between resident tensors, and checks it against f32:
//! `cargo run --release -p quantmill --example matmul -- [DEVICE]`

use std::time::Instant;

use quantmill::{Device, Format, Matrix, Shape, Tensor};

const ROWS: usize = 4096;
const COLUMNS: usize = 4096;
const TOKENS: usize = 32;
const REPEATS: u32 = 20;

fn main() -> quantmill::Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("auto".into()))?;
    let wave = |len: usize| (0..len).map(|at| (at as f32 * 0.37).sin()).collect::<Vec<_>>();
    let (weights, inputs) = (wave(ROWS * COLUMNS), wave(TOKENS * COLUMNS));

    let matrix = Matrix::quantise(&device, Format::Q8_0, Shape::matrix(ROWS, COLUMNS), &weights)?;
    let x = Tensor::from_slice(&device, &inputs)?;
    let y = Tensor::zeros(&device, TOKENS * ROWS)?;
    matrix.multiply_into(&x, &y)?; // The first call compiles.

    let start = Instant::now();
    for _ in 0..REPEATS {
        matrix.multiply_into(&x, &y)?;
    }
    println!("{TOKENS} rows by {matrix:?}: {:.0?} each", start.elapsed() / REPEATS);

    let exact: f32 = inputs.iter().zip(&weights[..COLUMNS]).map(|(x, weight)| x * weight).sum();
    println!("y[0] is {:.1}, and {exact:.1} in f32", y.to_vec()?[0]);
    Ok(())
}
