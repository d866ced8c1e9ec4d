//! `quantmill bench`

mod profile;
mod test;

use std::num::NonZeroUsize;

use anyhow::Result;
use quantmill_engine::{Engine, Job};
use quantmill_graph::Device;
use quantmill_models::{Blueprint, Decoder, Head};
use serde_json::json;

use crate::model::{self, ModelArg};
use crate::{Common, environment};
use test::Test;

/// Generation is sampled over this many steps for a profile or for the experts that it touches.
const SAMPLED_STEPS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// pp512 reads a prompt and tg128 generates; tg64@8192 after a context; tg32x8 for 8 sequences
    #[arg(value_name = "TEST", default_values = ["pp512", "tg128"])]
    tests: Vec<Test>,
    /// Timed runs of each test, after one to warm up
    #[arg(short, long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Also show where a step's time goes, kernel by kernel
    #[arg(long)]
    profile: bool,
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let blueprint = common.blueprint(&args.model.open()?)?;
    let jobs: Vec<_> = args.tests.iter().map(|test| test.job(common.load.precision)).collect();
    let device = common.device_for(&blueprint, &jobs)?;
    let free_at_start = device.free_memory();
    let decoder = model::load(&blueprint, device)?;
    let mut bench = Bench { blueprint, decoder, free_at_start, rng: fastrand::Rng::with_seed(1) };
    common.output.text("test               tok/s  spread     GB/s  TFLOP/s  peak MiB")?;
    for (&test, job) in args.tests.iter().zip(&jobs) {
        bench.report(test, job, args, common)?;
    }
    Ok(())
}

struct Bench {
    blueprint: Blueprint,
    decoder: Decoder,
    free_at_start: Option<usize>,
    rng: fastrand::Rng,
}

impl Bench {
    fn report(&mut self, test: Test, job: &Job, args: &Args, common: &Common) -> Result<()> {
        let experts = self.distinct_experts(test, job)?;
        let mut engine = Engine::new(&self.decoder, job)?;
        let vocabulary = self.blueprint.config.vocabulary;
        let mut runs = vec![];
        for _ in 0..=args.runs.get() {
            test.prepare(&mut engine, vocabulary, &mut self.rng)?;
            runs.push(test::finish(&mut engine)?);
        }
        let steps = runs.remove(0).steps;
        runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let seconds = (runs[runs.len() / 2].seconds + runs[(runs.len() - 1) / 2].seconds) / 2.0;
        let spread = (runs[runs.len() - 1].seconds - runs[0].seconds) / seconds;

        let (bytes, flops) =
            test.cost(&self.blueprint, job.precision, steps, experts.unwrap_or(0.0));
        let rate = test.token_count() as f64 / seconds;
        let (gigabytes, teraflops) = (bytes / seconds / 1e9, flops / seconds / 1e12);
        let device = self.decoder.device().as_ref();
        let peak_mib = peak_bytes(device, self.free_at_start).map(|bytes| bytes >> 20);
        let peak = peak_mib.map_or("-".into(), |mib| mib.to_string());
        let touched =
            experts.map(|count| format!("  {count:.1} distinct experts a layer and step"));
        common.output.result(
            format_args!(
                "{test:<14}{rate:>10.1}{:>7.1}%{gigabytes:>9.1}{teraflops:>9.3}{peak:>10}{}",
                100.0 * spread,
                touched.unwrap_or_default()
            ),
            json!({
                "test": test.to_string(),
                "device": device.caps().id,
                "tokens_per_s": rate,
                "ms": 1e3 * seconds,
                "spread": spread,
                "gb_per_s": gigabytes,
                "tflop_per_s": teraflops,
                "peak_mib": peak_mib,
                "distinct_experts": experts,
            }),
        )?;
        if args.profile {
            test.prepare(&mut engine, vocabulary, &mut self.rng)?;
            profile::report(&mut engine, test, common.output)?;
        }
        Ok(())
    }

    /// The mean count of experts that a mixture uses in a step. It takes a run of its own, since
    /// the timed ones keep their routes on the device.
    fn distinct_experts(&mut self, test: Test, job: &Job) -> Result<Option<f64>> {
        let config = &self.blueprint.config;
        if config.experts().is_none() {
            return Ok(None);
        }
        let mut engine = Engine::new(&self.decoder, &Job { head: Head::SampleWithRoutes, ..*job })?;
        Test { depth: 0, ..test }.prepare(&mut engine, config.vocabulary, &mut self.rng)?;
        let mut counts = vec![];
        for _ in 0..SAMPLED_STEPS {
            if engine.scheduler().is_idle() {
                break;
            }
            engine.step()?;
            let distinct = |ids: &[u32]| ids.iter().collect::<std::collections::HashSet<_>>().len();
            counts.extend(engine.routes().map(distinct));
        }
        Ok(Some(counts.iter().sum::<usize>() as f64 / counts.len() as f64))
    }
}

/// On the CPU, the process's peak. On a GPU, what has gone from its free memory since it was opened.
fn peak_bytes(device: &dyn Device, free_at_start: Option<usize>) -> Option<usize> {
    if device.caps().id == "cpu" {
        return environment::peak_resident_bytes();
    }
    Some(free_at_start?.saturating_sub(device.free_memory()?))
}
