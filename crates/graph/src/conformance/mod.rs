//! One table of cases that holds every op, format and kernel path of every device to the oracle.

mod attention;
mod experts;
mod linear;
mod low_rank;
mod pictures;
mod rows;
mod sampling;
mod steering;
mod trial;

use std::sync::Arc;

use crate::{Caps, Device, Oracle, Precision, Result};
use trial::Trial;

type Body = dyn Fn(&mut Trial) -> Result<()> + Send + Sync;

/// A small program with seeded inputs.
#[derive(Clone)]
pub struct Case {
    /// Such as `linear/Q4_K/33x72x512/fast`.
    pub name: String,
    precision: Precision,
    rounding: Rounding,
    body: Arc<Body>,
}

/// What a case may lose in fast precision.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rounding {
    /// Nothing beyond f32's own rounding.
    None,
    /// Operands become f16.
    Half,
    /// Activations meet quantised weights, so they may become int8.
    Int8,
}

/// How a device did on one case.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The highest relative RMS error among the case's results. It is infinite for a NaN, for a
    /// wrong id, and for a step that gave other bits when it was repeated.
    pub error: f64,
    /// The highest error that passes.
    pub tolerance: f64,
}

impl Verdict {
    /// Whether the device agrees with the oracle.
    pub fn passed(self) -> bool {
        self.error <= self.tolerance
    }
}

/// What the oracle makes of a case. One serves every path of every device.
pub struct Expected(Vec<trial::Observation>);

impl Case {
    /// Runs the case on the oracle.
    pub fn expected(&self) -> Result<Expected> {
        self.observe(&Oracle::default(), false).map(Expected)
    }

    /// Runs the case on `device` and compares.
    pub fn check(&self, device: &dyn Device, expected: &Expected) -> Result<Verdict> {
        let found = self.observe(device, true)?;
        let errors = found.iter().zip(&expected.0).map(|(found, expected)| found.error(expected));
        Ok(Verdict { error: errors.fold(0.0, f64::max), tolerance: self.tolerance(device.caps()) })
    }

    fn observe(&self, device: &dyn Device, repeat: bool) -> Result<Vec<trial::Observation>> {
        let mut trial = Trial::new(device, self.precision, repeat);
        (self.body)(&mut trial)?;
        Ok(trial.into_observations())
    }

    fn tolerance(&self, caps: &Caps) -> f64 {
        match (self.precision, self.rounding) {
            (Precision::Exact, _) | (_, Rounding::None) => 1e-4,
            (Precision::Fast, Rounding::Int8) if caps.rounds_to_int8 => 3e-2,
            (Precision::Fast, _) => 5e-3,
        }
    }
}

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut table = Table(vec![]);
    rows::cases(&mut table);
    linear::cases(&mut table);
    attention::cases(&mut table);
    experts::cases(&mut table);
    low_rank::cases(&mut table);
    sampling::cases(&mut table);
    steering::cases(&mut table);
    pictures::cases(&mut table);
    table.0
}

/// Runs the cases whose name starts with `prefix` on every path of `device`, and describes each
/// failure. This is the body of every back end's conformance test.
pub fn failures(device: Arc<dyn Device>, prefix: &str) -> Result<Vec<String>> {
    failures_within(device, prefix, |_| Reach::EveryPath)
}

/// Where a case is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// On the device's own path and on each lesser one.
    EveryPath,
    /// On the device's own.
    OwnPath,
    /// Nowhere.
    NoPath,
}

/// The same for a device that is too slow to run every case everywhere.
pub fn failures_within(
    device: Arc<dyn Device>,
    prefix: &str,
    reach: impl Fn(&Case) -> Reach,
) -> Result<Vec<String>> {
    let mut paths = device.lesser_paths()?;
    paths.insert(0, device);
    let selected: Vec<_> =
        cases().into_iter().filter(|case| case.name.starts_with(prefix)).collect();
    if selected.is_empty() {
        return Ok(vec![format!("no case starts with `{prefix}`")]);
    }
    let mut failures = vec![];
    for case in selected.into_iter().filter(|case| reach(case) != Reach::NoPath) {
        let expected = case.expected()?;
        for path in if reach(&case) == Reach::OwnPath { &paths[..1] } else { &paths } {
            let problem = match case.check(path.as_ref(), &expected) {
                Ok(verdict) if verdict.passed() => continue,
                Ok(Verdict { error, tolerance }) => format!("error {error:.1e} > {tolerance:.0e}"),
                Err(error) => error.to_string(),
            };
            failures.push(format!("{} on {}: {problem}", case.name, path.caps().path));
        }
    }
    Ok(failures)
}

struct Table(Vec<Case>);

impl Table {
    /// Adds a case in both precisions.
    fn both(
        &mut self,
        name: &str,
        rounding: Rounding,
        body: impl Fn(&mut Trial) -> Result<()> + Send + Sync + 'static,
    ) {
        let body: Arc<Body> = Arc::new(body);
        for (precision, suffix) in [(Precision::Fast, "fast"), (Precision::Exact, "exact")] {
            let (name, body) = (format!("{name}/{suffix}"), Arc::clone(&body));
            self.0.push(Case { name, precision, rounding, body });
        }
    }

    /// Adds a case in fast precision alone: one that is there for a tile size or a threshold, or
    /// whose ops take no notice of precision.
    fn fast(
        &mut self,
        name: &str,
        rounding: Rounding,
        body: impl Fn(&mut Trial) -> Result<()> + Send + Sync + 'static,
    ) {
        let (name, precision) = (format!("{name}/fast"), Precision::Fast);
        self.0.push(Case { name, precision, rounding, body: Arc::new(body) });
    }
}
