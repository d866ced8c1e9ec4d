//! The tests of an autoencoder, such as `decode1024`.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use quantmill::internal;
use quantmill::internal::graph::ImageShape;
use quantmill::internal::models::autoencoder::{Autoencoder, Direction, Image};
use serde_json::json;

use super::{Args, Timing, peak_bytes, profile};
use crate::Common;
use crate::output::note;

/// One half of an autoencoder on a square image.
#[derive(Clone, Copy, Debug)]
pub struct ImageTest {
    direction: Direction,
    side: usize,
}

impl ImageTest {
    pub fn parse(name: &str) -> Option<Self> {
        let (direction, digits) = match name.split_at_checked(6)? {
            ("encode", digits) => (Direction::Encode, digits),
            ("decode", digits) => (Direction::Decode, digits),
            _ => return None,
        };
        let side = digits.parse().ok().filter(|side| (1..=ImageShape::MAX_SIDE).contains(side))?;
        Some(Self { direction, side })
    }

    /// What is timed when no test is named.
    pub fn defaults(model: &Autoencoder) -> Vec<Self> {
        let possible = [Direction::Decode, Direction::Encode]
            .into_iter()
            .filter(|&it| model.check(it).is_ok());
        possible.map(|direction| Self { direction, side: 1024 }).collect()
    }

    /// Noise of the size that the network takes.
    fn input(self, model: &Autoencoder) -> Result<Image> {
        let (side, channels) = match self.direction {
            Direction::Encode => (self.side, 3),
            Direction::Decode => (self.side.div_ceil(model.factor), model.latent_channels),
        };
        let noise =
            Image::from_fn(ImageShape { height: side, width: side, channels }, |_, _, _| {
                fastrand::f32()
            })?;
        Ok(if self.direction == Direction::Encode { model.prepare(&noise, 1)? } else { noise })
    }
}

impl fmt::Display for ImageTest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.direction == Direction::Encode { "encode" } else { "decode" };
        f.pad(&format!("{verb}{}", self.side))
    }
}

pub fn main(model: &Autoencoder, tests: &[ImageTest], args: &Args, common: &Common) -> Result<()> {
    let directions: Vec<_> = tests.iter().map(|test| test.direction).collect();
    let (options, opened) = (common.load.for_autoencoder()?, common.device.open_one()?);
    let (device, mut load) = internal::autoencoder_halves(model, &directions, &opened, &options)?;
    let free_at_start = device.free_memory();
    common.output.text("test                  ms  spread  TFLOP/s  peak MiB")?;
    for test in tests {
        let (mut runner, input) = (load(test.direction)?, test.input(model)?);
        let mut resident = runner
            .fits_whole(model, input.shape)?
            .then(|| runner.resident(model, &input))
            .transpose()?;
        if resident.is_none() {
            note(format_args!(
                "{test} goes in strips, so its time includes transfers and compiling"
            ));
        }
        let Timing { seconds, spread } = Timing::of(args.runs, || {
            let start = Instant::now();
            match &mut resident {
                Some(resident) => resident.run()?,
                None => drop(runner.run(model, input.clone())?),
            }
            Ok(start.elapsed().as_secs_f64())
        })?;

        let teraflops = runner.flops(model, input.shape)? / seconds / 1e12;
        let peak_mib =
            resident.as_ref().and(peak_bytes(device.as_ref(), free_at_start)).map(|it| it >> 20);
        let peak = peak_mib.map_or("-".into(), |mib| mib.to_string());
        let (ms, percent) = (1e3 * seconds, 100.0 * spread);
        common.output.result(
            format_args!("{test:<14}{ms:>10.2}{percent:>7.1}%{teraflops:>9.3}{peak:>10}"),
            json!({
                "test": test.to_string(),
                "device": device.caps().id,
                "ms": ms,
                "spread": spread,
                "tflop_per_s": teraflops,
                "peak_mib": peak_mib,
            }),
        )?;
        if let Some(resident) = resident.as_mut().filter(|_| args.profile) {
            profile::report(*test, &resident.profile()?, 1, common.output)?;
        }
    }
    Ok(())
}
