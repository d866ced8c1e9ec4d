//! `quantmill check`

mod parallel;
mod timing;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use quantmill::internal::graph::conformance::{self, Case, Verdict};
use quantmill::internal::graph::{Caps, Device};
use quantmill::internal::{self, backends};
use serde_json::json;

use crate::output::{Output, StatusLine, note};
use crate::{Common, WrongUsage, progress};

/// Every table of cases.
const SOURCES: &[fn() -> Vec<Case>] = &[
    conformance::cases,
    quantmill::internal::models::conformance::cases,
    quantmill::internal::models::diffusion::conformance::cases,
];

/// How the names start of the cases that have weights to place on a list of devices.
const SPREAD_CASES: &[&str] = &["model/", "tower/", "linear/", "experts/", "low-rank/"];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill check --device cuda
  quantmill check --device cuda,cpu model/
  quantmill check Q4_K attention/
  quantmill check --time time/")]
pub struct Args {
    /// Run only the cases whose name contains one of these, such as Q4_K or attention/
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Also time full-size products; these cases are named time/FORMAT
    #[arg(long)]
    time: bool,
    /// Cases to run at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

/// How one family of kernels did on one case.
struct Outcome<'a> {
    case: &'a str,
    path: &'a str,
    verdict: Result<Verdict, String>,
}

impl Outcome<'_> {
    fn passed(&self) -> bool {
        self.verdict.as_ref().is_ok_and(|verdict| verdict.passed())
    }
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let filters: Vec<_> = args.filters.iter().map(|filter| filter.to_lowercase()).collect();
    let wanted = |name: &str| {
        filters.is_empty() || filters.iter().any(|filter| name.to_lowercase().contains(filter))
    };
    let is_spread = |name: &str| SPREAD_CASES.iter().any(|start| name.starts_with(start));
    let mut cases: Vec<_> = SOURCES.iter().flat_map(|source| source()).collect();
    cases.retain(|case| wanted(&case.name) && (!common.device.is_list() || is_spread(&case.name)));
    let timed = timing::formats(|name| args.time && wanted(name));
    ensure!(
        !cases.is_empty() || !timed.is_empty(),
        WrongUsage(format!("no case has `{}` in its name", args.filters.join("` or `")))
    );
    let devices = open_without_fallback(common)?;
    let paths = match &devices[..] {
        [only] => [devices.clone(), only.fallback_paths()?].concat(),
        several => quantmill::internal::placement::trials(several),
    };
    let jobs = args.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);

    let failures = if cases.is_empty() { 0 } else { conform(&paths, &cases, jobs, common.output)? };
    if !timed.is_empty() {
        timing::report(devices[0].as_ref(), &timed, common.load.precision, jobs, common.output)?;
    }
    ensure!(failures == 0, "{failures} checks failed on {}", paths[0].caps().id);
    Ok(())
}

/// Opens devices that stay with their families of kernels even if one of them fails.
fn open_without_fallback(common: &Common) -> Result<Vec<Arc<dyn Device>>> {
    let chosen = internal::backends_of(&common.device.open()?, &progress::observer())?;
    let all = Vec::from_iter(chosen.into_iter().map(|device| device.caps().clone()));
    let reopen = |caps: Caps| {
        let mut options = common.device.options();
        options.kernels = Some(caps.path);
        Ok(backends::open(caps.id.parse()?, &options)?)
    };
    all.into_iter().map(reopen).collect()
}

/// Runs the cases on each of a device's families of kernels, or on each placement over several
/// devices, and returns how many failed.
fn conform(
    paths: &[Arc<dyn Device>],
    cases: &[Case],
    jobs: usize,
    output: Output,
) -> Result<usize> {
    let (start, progress, done) = (Instant::now(), StatusLine::new(), AtomicUsize::new(0));
    let outcomes = parallel::map(cases, jobs, |case| {
        let outcomes = on_each_path(case, paths);
        let done = done.fetch_add(1, Ordering::Relaxed) + 1;
        progress.set(format_args!("{done} of {} cases", cases.len()));
        // JSON goes out at once, so that a run that is cut short keeps what it found.
        let mut printed = outcomes.iter().filter(|_| output.json);
        printed.try_for_each(|outcome| print(outcome, &paths[0].caps().name, output))?;
        Ok(outcomes)
    });
    drop(progress);

    let outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
    let mut outcomes: Vec<_> = outcomes.into_iter().flatten().collect();
    outcomes.sort_by_key(|outcome| !outcome.passed());
    summarise(&outcomes, output)?;
    for outcome in outcomes.iter().filter(|outcome| !output.json && !outcome.passed()) {
        print(outcome, &paths[0].caps().name, output)?;
    }
    let failures = outcomes.iter().filter(|outcome| !outcome.passed()).count();
    let (passed, seconds) = (outcomes.len() - failures, start.elapsed().as_secs_f64());
    note(format_args!("{passed} passed and {failures} failed in {seconds:.1} s"));
    Ok(failures)
}

fn on_each_path<'a>(case: &'a Case, paths: &'a [Arc<dyn Device>]) -> Vec<Outcome<'a>> {
    let expected = case.expected();
    let outcome = |device: &'a Arc<dyn Device>| {
        let verdict = match &expected {
            Ok(expected) => case.check(device, expected).map_err(|error| error.to_string()),
            Err(error) => Err(format!("the reference failed: {error}")),
        };
        Outcome { case: &case.name, path: &device.caps().path, verdict }
    };
    paths.iter().map(outcome).collect()
}

/// Prints one line for each family of kernels and op.
fn summarise(outcomes: &[Outcome], output: Output) -> Result<()> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for outcome in outcomes {
        groups.entry((outcome.path, outcome.case.split('/').next())).or_default().push(outcome);
    }
    let width = outcomes.iter().map(|outcome| outcome.path.len()).fold(7, usize::max);
    output
        .text(format_args!("{:<width$}  op            passed  failed  worst error", "kernels"))?;
    for ((path, op), group) in groups {
        let passed = group.iter().filter(|outcome| outcome.passed()).count();
        let errors = group.iter().flat_map(|outcome| &outcome.verdict).map(|verdict| verdict.error);
        let (op, failed) = (op.unwrap_or_default(), group.len() - passed);
        let worst = errors.fold(0.0, f64::max);
        output
            .text(format_args!("{path:<width$}  {op:<14}{passed:>6}{failed:>8}{worst:>13.1e}"))?;
    }
    Ok(())
}

fn print(outcome: &Outcome, device: &str, output: Output) -> Result<()> {
    let Outcome { case, path, verdict } = outcome;
    let problem = match verdict {
        Ok(verdict) => verdict.to_string(),
        Err(failure) => failure.clone(),
    };
    let json = json!({
        "case": case,
        "device": device,
        "kernels": path,
        "passed": outcome.passed(),
        "error": verdict.as_ref().ok().map(|verdict| verdict.error),
        "tolerance": verdict.as_ref().ok().map(|verdict| verdict.tolerance),
        "row_error": verdict.as_ref().ok().map(|verdict| verdict.row_error),
        "row_tolerance": verdict.as_ref().ok().map(|verdict| verdict.row_tolerance()),
        "failure": verdict.as_ref().err(),
    });
    Ok(output.result(format_args!("FAILED {case} on {path}: {problem}"), json)?)
}
