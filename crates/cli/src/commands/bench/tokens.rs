//! The tests of a language model.

use std::collections::HashSet;

use anyhow::Result;
use quantmill::internal;
use quantmill::internal::engine::{Draft, DraftCounts, Engine, EngineConfig, Placement};
use quantmill::internal::models::{Head, LoadedModel};
use serde_json::json;

use super::workload::{self, Workload};
use super::{Args, Timing, peak_bytes, profile, verification};
use crate::Common;
use crate::output::{Output, warn};

/// How many decode steps are measured for a profile, or to count the active experts.
const SAMPLED_STEPS: usize = 8;

pub fn main(tests: &[Workload], args: &Args, common: &Common) -> Result<()> {
    let mut options = common.load.for_language();
    options.draft = Draft::Off;
    args.adaptations.add_with_one_skill(&mut options)?;
    args.drafts.apply(&mut options);
    let mut builder = internal::engine_builder(&args.model.model, &options)?;
    warn(&builder.warnings);
    // Keep the drafter on its shortlist of common tokens. Random ids would make it switch to the
    // whole vocabulary, as text in a rare language does.
    builder.blueprint.drafter.iter_mut().for_each(|it| it.shortlist.least_coverage = 0.0);
    let has_drafter = builder.blueprint.drafter.is_some();
    let config = |test: &Workload| {
        let config = test.config(&options);
        let draft = if has_drafter { Draft::Model } else { Draft::Ngram };
        let drafting = EngineConfig { draft, draft_tokens: Some(test.drafts), ..config };
        if test.drafts > 0 { drafting } else { config }
    };
    let configs: Vec<_> = tests.iter().map(config).collect();
    let placed = internal::place(&common.device.open()?, &builder, &configs, &options.observer);
    let Placement { device, configs, .. } =
        placed.map_err(|error| common.device.with_cure(error))?;
    let free_at_start = device.free_memory();
    let model =
        builder.load_weights(device, internal::load_progress(&builder, &options.observer))?;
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
        let plain_seconds = self.seconds_without_drafts(test, config, args)?;
        let mut engine = self.engine(test, config)?;
        let (Timing { seconds, spread }, steps) = self.time(&mut engine, test, args)?;
        let relative = plain_seconds.map(|plain| seconds / plain);

        let (bytes, flops) = test.cost(engine.program(), steps, experts.unwrap_or(0.0));
        let rate = test.token_count() as f64 / seconds;
        let (gigabytes, teraflops) = (bytes / seconds / 1e9, flops / seconds / 1e12);
        let device = self.model.device().as_ref();
        let peak_mib = peak_bytes(device, self.free_at_start).map(|bytes| bytes >> 20);
        let peak = peak_mib.map_or("-".into(), |mib| mib.to_string());
        let touched =
            experts.map(|count| format!("  {count:.1} distinct experts a layer and step"));
        let DraftCounts { drafted, accepted } = engine.scheduler().stats().drafts;
        let drafts = match relative {
            Some(relative) => {
                let step_ms = 1e3 * seconds / steps as f64;
                Some(format!("  {step_ms:.2} ms a step, {relative:.3} times a plain one"))
            }
            None => (drafted > 0).then(|| format!("  {accepted} of {drafted} drafts accepted")),
        };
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
                "plain_steps": relative,
            }),
        )?;
        if args.profile {
            test.prepare(&mut engine, &mut self.rng, &args.adaptations)?;
            profile_steps(&mut engine, test, common.output)?;
        }
        Ok(())
    }

    fn engine(&self, test: Workload, config: &EngineConfig) -> Result<Engine> {
        let mut engine = Engine::new(&self.model, config)?;
        if test.drafts > 0 && config.draft == Draft::Ngram {
            verification::draft_for_free(&mut engine, test.drafts);
        }
        Ok(engine)
    }

    /// Also returns the steps of a run.
    fn time(
        &mut self,
        engine: &mut Engine,
        test: Workload,
        args: &Args,
    ) -> Result<(Timing, usize)> {
        let mut steps = 0;
        let timing = Timing::of(args.runs, || {
            test.prepare(engine, &mut self.rng, &args.adaptations)?;
            let run = match test.drafts {
                0 => workload::finish(engine)?,
                _ => verification::time_steps(engine, test)?,
            };
            steps = run.steps;
            Ok(run.seconds)
        })?;
        Ok((timing, steps))
    }

    /// For a test of drafts, the time of as many plain steps.
    fn seconds_without_drafts(
        &mut self,
        test: Workload,
        config: &EngineConfig,
        args: &Args,
    ) -> Result<Option<f64>> {
        if test.drafts == 0 {
            return Ok(None);
        }
        let mut engine = Engine::new(&self.model, &EngineConfig { draft: Draft::Off, ..*config })?;
        Ok(Some(self.time(&mut engine, Workload { drafts: 0, ..test }, args)?.0.seconds))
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
            self.engine(test, &EngineConfig { head: Head::SampleWithRoutes, ..*config })?;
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
