//! The tests of a diffusion model: `step1024` is one pass of its transformer, and `draw1024` a whole
//! picture, from the prompt to the pixels.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use quantmill::internal;
use quantmill::internal::engine::drawing::{DrawJob, DrawRequest, Pipeline, Planner, to_rgb};
use serde_json::json;

use super::{Args, Timing, profile};
use crate::Common;

/// With its template, a prompt is padded to about this many tokens.
const PROMPT_TOKENS: usize = 120;

#[derive(Clone, Copy, Debug)]
pub struct DrawTest {
    is_whole: bool,
    side: usize,
}

impl DrawTest {
    /// What is timed when no test is named.
    pub const DEFAULTS: [Self; 2] =
        [Self { is_whole: false, side: 1024 }, Self { is_whole: true, side: 1024 }];

    pub fn parse(name: &str) -> Option<Self> {
        let (verb, side) =
            name.split_at_checked(4).filter(|it| ["step", "draw"].contains(&it.0))?;
        Some(Self { is_whole: verb == "draw", side: side.parse().ok()? })
    }

    fn job(self, planner: &Planner) -> Result<Arc<DrawJob>> {
        let mut request = DrawRequest { size: Some([self.side; 2]), ..DrawRequest::default() };
        // Every vocabulary of Qwen has one token for each digit.
        request.prompt =
            "7".repeat(PROMPT_TOKENS.saturating_sub(planner.plan(&request)?.prompt_tokens()));
        Ok(planner.plan(&request)?.into())
    }

    /// Returns the timing and the FLOPs of the transformer's passes.
    fn run(self, pipeline: &mut Pipeline, args: &Args, common: &Common) -> Result<(Timing, f64)> {
        let (job, observer) = (self.job(pipeline.planner())?, &mut |_| ControlFlow::Continue(()));
        let conditioning = pipeline.condition(&job, observer)?;
        let (denoiser, pass) = pipeline.pass(&conditioning)?;
        let flops = denoiser.flops(pass);
        if !self.is_whole {
            let timing = Timing::of(args.runs, || {
                let start = Instant::now();
                denoiser.predict(pass)?;
                Ok(start.elapsed().as_secs_f64())
            })?;
            if args.profile {
                profile::report(self, &denoiser.profile(pass)?, 1, common.output)?;
            }
            return Ok((timing, flops));
        }
        let mut ends = [0.0; 3];
        let timing = Timing::of(args.runs, || {
            let start = Instant::now();
            let conditioning = pipeline.condition(&job, observer)?;
            ends[0] = start.elapsed().as_secs_f64();
            let latents = pipeline.denoise(&conditioning, 0, observer)?;
            ends[1] = start.elapsed().as_secs_f64();
            to_rgb(&pipeline.decode(&latents)?)?;
            ends[2] = start.elapsed().as_secs_f64();
            Ok(ends[2])
        })?;
        if args.profile {
            let [prompt, steps, decoding] =
                [ends[0], ends[1] - ends[0], ends[2] - ends[1]].map(|seconds| 1e3 * seconds);
            common.output.result(
                format_args!("prompt {prompt:.1} ms, steps {steps:.1} ms, decoding {decoding:.1} ms"),
                json!({ "profile": self.to_string(), "prompt_ms": prompt, "steps_ms": steps, "decoding_ms": decoding }),
            )?;
        }
        Ok((timing, flops * (job.steps * (1 + usize::from(job.guidance > 1.0))) as f64))
    }
}

impl fmt::Display for DrawTest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{}", if self.is_whole { "draw" } else { "step" }, self.side))
    }
}

pub fn main(tests: &[DrawTest], args: &Args, common: &Common) -> Result<()> {
    let options = args.parts.options(args.adaptations.for_diffusion()?, &common.load);
    let planner = internal::planner(&args.model.model, &options)?;
    let largest = tests.iter().max_by_key(|test| test.side).unwrap_or(&DrawTest::DEFAULTS[0]);
    let (job, device) = (largest.job(&planner)?, common.device.open_one()?);
    let mut pipeline = internal::pipeline(&planner, &job, &device, &options)?;
    common.output.text("test                  ms  spread  TFLOP/s")?;
    for test in tests {
        let (Timing { seconds, spread }, flops) = test.run(&mut pipeline, args, common)?;
        let (ms, percent, teraflops) = (1e3 * seconds, 100.0 * spread, flops / seconds / 1e12);
        common.output.result(
            format_args!("{test:<14}{ms:>10.2}{percent:>7.1}%{teraflops:>9.3}"),
            json!({ "test": test.to_string(), "ms": ms, "spread": spread, "tflop_per_s": teraflops }),
        )?;
    }
    Ok(())
}
