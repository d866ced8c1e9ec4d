//! The tests of a language model.

use std::collections::HashSet;

use anyhow::Result;
use quantmill_engine::{Draft, DraftCounts, Engine, EngineConfig};
use quantmill_models::{Head, LoadedModel};
use serde_json::json;

use super::workload::{self, Workload};
use super::{Args, Timing, peak_bytes, profile};
use crate::output::Output;
use crate::{Common, model};

/// How many decode steps are measured for a profile, or to count the active experts.
const SAMPLED_STEPS: usize = 8;

pub fn main(tests: &[Workload], args: &Args, common: &Common) -> Result<()> {
    let builder = args.adaptations.builder(common, args.model.open()?)?;
    let config = |test: &Workload| args.drafts.apply(test.config(&common.load), Draft::Off);
    let configs: Vec<_> = tests.iter().map(config).collect();
    let device = common.device_for(&builder, &configs)?;
    let free_at_start = device.free_memory();
    let model = builder.load_weights(device, model::show_progress(&builder))?;
    let mut bench = Bench { model, free_at_start, rng: fastrand::Rng::with_seed(1) };
    common.output.text("test               tok/s  spread     GB/s  TFLOP/s  peak MiB")?;
    for (&test, config) in tests.iter().zip(&configs) {
        bench.report(test, config, args, common)?;
    }
    Ok(())
}

struct Bench {
    model: LoadedModel,
    free_at_start: Option<usize>,
    rng: fastrand::Rng,
}

impl Bench {
    fn report(
        &mut self,
        test: Workload,
        config: &EngineConfig,
        args: &Args,
        common: &Common,
    ) -> Result<()> {
        let experts = self.distinct_experts(test, config, args)?;
        let mut engine = Engine::new(&self.model, config)?;
        let mut steps = 0;
        let Timing { seconds, spread } = Timing::of(args.runs, || {
            test.prepare(&mut engine, &mut self.rng, &args.adaptations)?;
            let run = workload::finish(&mut engine)?;
            steps = run.steps;
            Ok(run.seconds)
        })?;

        let (bytes, flops) = test.cost(engine.program(), steps, experts.unwrap_or(0.0));
        let rate = test.token_count() as f64 / seconds;
        let (gigabytes, teraflops) = (bytes / seconds / 1e9, flops / seconds / 1e12);
        let device = self.model.device().as_ref();
        let peak_mib = peak_bytes(device, self.free_at_start).map(|bytes| bytes >> 20);
        let peak = peak_mib.map_or("-".into(), |mib| mib.to_string());
        let touched =
            experts.map(|count| format!("  {count:.1} distinct experts a layer and step"));
        let DraftCounts { drafted, accepted } = engine.scheduler().stats().drafts;
        let drafts = (drafted > 0).then(|| format!("  {accepted} of {drafted} drafts accepted"));
        common.output.result(
            format_args!(
                "{test:<14}{rate:>10.1}{:>7.1}%{gigabytes:>9.1}{teraflops:>9.3}{peak:>10}{}{}",
                100.0 * spread,
                touched.unwrap_or_default(),
                drafts.unwrap_or_default()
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
                "drafted": drafted,
                "accepted": accepted,
            }),
        )?;
        if args.profile {
            test.prepare(&mut engine, &mut self.rng, &args.adaptations)?;
            profile_steps(&mut engine, test, common.output)?;
        }
        Ok(())
    }

    /// The mean number of distinct experts that a MoE layer uses in a step. This needs a run of its
    /// own, since the timed runs do not copy the routing to the host.
    fn distinct_experts(
        &mut self,
        test: Workload,
        config: &EngineConfig,
        args: &Args,
    ) -> Result<Option<f64>> {
        if self.model.architecture().experts().is_none() {
            return Ok(None);
        }
        let mut engine =
            Engine::new(&self.model, &EngineConfig { head: Head::SampleWithRoutes, ..*config })?;
        Workload { depth: 0, ..test }.prepare(&mut engine, &mut self.rng, &args.adaptations)?;
        let mut counts = vec![];
        for _ in 0..SAMPLED_STEPS {
            if engine.scheduler().is_idle() {
                break;
            }
            engine.step()?;
            let distinct = |ids: &[u32]| ids.iter().collect::<HashSet<_>>().len();
            counts.extend(engine.routes().map(distinct));
        }
        Ok(Some(counts.iter().sum::<usize>() as f64 / counts.len() as f64))
    }
}

/// Profiles a prepared test: the whole prefill, or the middle steps of the decode.
fn profile_steps(engine: &mut Engine, test: Workload, output: Output) -> Result<()> {
    let (skipped, most) = match test.generates {
        true => (test.tokens.saturating_sub(SAMPLED_STEPS) / 2, SAMPLED_STEPS),
        false => (0, usize::MAX),
    };
    (0..skipped).try_for_each(|_| engine.step().map(drop))?;
    let (mut launches, mut steps) = (vec![], 0);
    while steps < most && !engine.scheduler().is_idle() {
        // A step that was already in flight is not profiled.
        let before = launches.len();
        engine.profiled_step(&mut launches)?;
        steps += usize::from(launches.len() > before);
    }
    profile::report(test, &launches, steps, output)
}
