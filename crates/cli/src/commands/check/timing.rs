//! Times `y = x Wᵀ` in each format, between resident tensors.
//!
//! A program chains products over more distinct weights than any cache holds, alternating between a
//! shape and its transpose, so that neither launch latency nor a warm cache is measured.

use std::time::Instant;

use anyhow::Result;
use quantmill::internal::backends;
use quantmill::internal::graph::{
    Batch, Builder, Device, Executable, Limits, Precision, Projection, TensorSpec, Weight,
};
use quantmill::internal::quant::{Format, Packed, Shape};
use serde_json::json;

use super::parallel;
use crate::output::Output;

/// Token counts at which a product is memory-bound, and at which it is compute-bound.
const FEW_TOKENS: [usize; 3] = [1, 8, 32];
const MANY_TOKENS: [usize; 2] = [512, 2048];
const WIDTH: usize = 4096;
/// Each case repeats for this long, and its fastest run is reported.
const SECONDS: f64 = 0.05;
const WARM_UP_SECONDS: f64 = 0.3;

/// How much work suits a kind of device.
#[derive(Clone, Copy)]
struct Sizes {
    rows: usize,
    distinct_bytes: usize,
    /// The fewest products in a chain, for few tokens and for many.
    products: [usize; 2],
    /// Whether kernels are compiled on first use. If so, a first run does that in parallel.
    compiles: bool,
}

const GPU: Sizes =
    Sizes { rows: 14336, distinct_bytes: 192 << 20, products: [48, 4], compiles: true };
const CPU: Sizes =
    Sizes { rows: 4096, distinct_bytes: 96 << 20, products: [1, 1], compiles: false };

/// A compiled chain, and the token counts to time it at.
struct Chain {
    executable: Box<dyn Executable>,
    products: usize,
    counts: &'static [usize],
}

/// The formats whose case is wanted.
pub fn formats(wanted: impl Fn(&str) -> bool) -> Vec<Format> {
    Format::ALL.iter().copied().filter(|format| wanted(&format!("time/{format}"))).collect()
}

pub fn report(
    device: &dyn Device,
    formats: &[Format],
    precision: Precision,
    jobs: usize,
    output: Output,
) -> Result<()> {
    let id = &device.caps().id;
    let emulated = |it: backends::Candidate| it.software && it.id.to_string() == *id;
    let on_host = id == "cpu" || id.starts_with("wgpu") && backends::candidates().any(emulated);
    let sizes = if on_host { CPU } else { GPU };
    let shape = Shape::matrix(sizes.rows, WIDTH);
    // One format takes up to 1 GiB with its scratch. Nothing is prepared while another is timed.
    let at_once = if on_host { 1 } else { device.free_memory().map_or(2, |free| free >> 31) };

    output.text(format_args!("\n{shape} weights, GB/s at 1, 8 and 32 tokens, TFLOP/s beyond"))?;
    output.text("format           1         8        32       512      2048")?;
    for group in formats.chunks(at_once.clamp(1, jobs)) {
        let prepared =
            parallel::map(group, jobs, |&format| sizes.prepare(device, format, precision));
        let mut prepared = prepared.into_iter().collect::<Result<Vec<_>>>()?;
        // A GPU lowers its clocks while it is idle during the preparation.
        prepared[0][0].seconds_per_product(1, WARM_UP_SECONDS)?;
        for (&format, chains) in group.iter().zip(prepared) {
            let mut row = format!("{format:<8}");
            for mut chain in chains {
                for &tokens in chain.counts {
                    let seconds = chain.seconds_per_product(tokens, SECONDS)?;
                    let gigabytes = format.bytes_of("", shape)? as f64 / seconds / 1e9;
                    let teraflops = 2.0 * (tokens * shape.weights()) as f64 / seconds / 1e12;
                    row += &match FEW_TOKENS.contains(&tokens) {
                        true => format!("{gigabytes:>10.1}"),
                        false => format!("{teraflops:>10.3}"),
                    };
                    let json = json!({
                        "case": format!("time/{format}"),
                        "shape": shape.to_string(),
                        "tokens": tokens,
                        "us": 1e6 * seconds,
                        "gb_per_s": gigabytes,
                        "tflop_per_s": teraflops,
                    });
                    if output.json {
                        output.result("", json)?;
                    }
                }
            }
            output.text(row)?;
        }
    }
    Ok(())
}

impl Sizes {
    fn prepare(
        self,
        device: &dyn Device,
        format: Format,
        precision: Precision,
    ) -> Result<[Chain; 2]> {
        let forward = Packed::random(format, Shape::matrix(self.rows, WIDTH), 1)?;
        let transposed = Packed::random(format, Shape::matrix(WIDTH, self.rows), 2)?;
        let count = self.distinct_bytes.div_ceil(forward.bytes().len()).next_multiple_of(2);
        let copies = [&forward, &transposed].into_iter().cycle().take(count);
        let weights = copies.map(|packed| device.load(packed)).collect::<Result<Vec<_>, _>>()?;
        let mut chains = [
            Chain::new(device, precision, &weights, self.products[0].max(count), &FEW_TOKENS)?,
            Chain::new(device, precision, &weights, self.products[1], &MANY_TOKENS)?,
        ];
        for chain in chains.iter_mut().filter(|_| self.compiles) {
            for &tokens in chain.counts {
                chain.executable.run(&Batch::of_rows(tokens), &[])?;
            }
        }
        Ok(chains)
    }
}

impl Chain {
    fn new(
        device: &dyn Device,
        precision: Precision,
        weights: &[Weight],
        products: usize,
        counts: &'static [usize],
    ) -> Result<Self> {
        let (most, mut rng) = (counts[counts.len() - 1], fastrand::Rng::with_seed(3));
        let input: Vec<_> = (0..most * WIDTH).map(|_| 2.0 * rng.f32() - 1.0).collect();
        let mut builder = Builder::new(precision);
        let mut value = builder.tensor_input(&device.upload(&input)?, WIDTH)?;
        for weight in weights.iter().cycle().take(products) {
            value = builder.linear(value, &Projection::of(weight.clone()))?;
        }
        builder.store(value, &device.alloc(TensorSpec::floats(input.len()))?)?;
        let executable = device.compile(&builder.finish(), Limits::rows(most))?;
        Ok(Self { executable, products, counts })
    }

    fn seconds_per_product(&mut self, tokens: usize, within: f64) -> Result<f64> {
        let (batch, first, mut best) = (Batch::of_rows(tokens), Instant::now(), f64::INFINITY);
        while best.is_infinite() || first.elapsed().as_secs_f64() < within {
            let start = Instant::now();
            self.executable.run(&batch, &[])?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok(best / self.products as f64)
    }
}
