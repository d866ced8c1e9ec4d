//! One table of cases that holds every op, format and kernel path of every device to the oracle.

mod attention;
mod delta_net;
mod encoders;
mod experts;
mod fp8;
mod harness;
mod images;
mod invariance;
mod latent;
mod linear;
mod logit_edits;
mod lora;
mod mamba;
mod masks;
mod observation;
mod rows;
mod sampling;
mod slots;

use std::fmt;
use std::sync::Arc;

use crate::{Caps, Device, Oracle, Precision, Result};
use harness::Harness;
pub use invariance::check_invariance;
use observation::Observation;

/// Runs a case on a device. The flag asks it to run each step twice and, on a batch-invariant device,
/// also in pieces.
type Body = dyn Fn(&Arc<dyn Device>, bool) -> Result<Vec<Observation>> + Send + Sync;

/// A small program with seeded inputs.
#[derive(Clone)]
pub struct Case {
    /// Such as `linear/Q4_K/33x72x512/fast`.
    pub name: String,
    precision: Precision,
    rounding: Rounding,
    body: Arc<Body>,
}

/// The rounding that a case is allowed in fast precision, which sets its tolerance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    /// Nothing beyond f32's own rounding.
    None,
    /// Operands become f16.
    Half,
    /// Activations meet quantised weights, so they may become int8.
    Int8,
    /// Keys and values become int8, on every device.
    Int8Cache,
}

/// How a device did on one case.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The highest relative RMS error among the case's results. It is infinite for a NaN, for a
    /// wrong id, and for a step that gave other bits when it was repeated.
    pub error: f64,
    /// The same for the worst single row, or pixel of an image.
    pub row_error: f64,
    /// The highest error that passes.
    pub tolerance: f64,
}

impl Verdict {
    /// The highest row error that passes. Rounding falls unevenly, so the worst of many rows is
    /// further off than their average even on a correct device.
    pub fn row_tolerance(self) -> f64 {
        2.0 * self.tolerance
    }

    /// Whether the device agrees with the oracle.
    pub fn passed(self) -> bool {
        self.error <= self.tolerance && self.row_error <= self.row_tolerance()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { error, row_error, tolerance } = self;
        write!(f, "error {error:.1e} (limit {tolerance:.0e}), ")?;
        write!(f, "in the worst row {row_error:.1e} (limit {:.0e})", self.row_tolerance())
    }
}

/// The oracle's results for a case. They can be reused for every path of every device.
pub struct Expected(Vec<Observation>);

impl Case {
    /// A case from a crate that this one cannot depend on, such as a whole model. `run` returns
    /// rows of `width` floats, and must give the same bits each time on one device. Its flag asks it
    /// to pass its steps to [`check_invariance`].
    pub fn of_rows(
        name: String,
        precision: Precision,
        rounding: Rounding,
        width: usize,
        run: impl Fn(&dyn Device, bool) -> Result<Vec<f32>> + Send + Sync + 'static,
    ) -> Self {
        let body = move |device: &Arc<dyn Device>, repeat: bool| {
            let values = run(device.as_ref(), false)?;
            let repeatable =
                !repeat || run(device.as_ref(), device.caps().batch_invariant)? == values;
            Ok(vec![match repeatable {
                true => Observation::Floats { values, width },
                false => Observation::Unrepeatable,
            }])
        };
        Self { name, precision, rounding, body: Arc::new(body) }
    }

    /// Runs the case on the oracle.
    pub fn expected(&self) -> Result<Expected> {
        let oracle: Arc<dyn Device> = Arc::new(Oracle::default());
        (self.body)(&oracle, false).map(Expected)
    }

    /// Runs the case on `device` and compares.
    pub fn check(&self, device: &Arc<dyn Device>, expected: &Expected) -> Result<Verdict> {
        let found = (self.body)(device, true)?;
        let errors = found.iter().zip(&expected.0).map(|(found, expected)| found.errors(expected));
        let [error, row_error] = Observation::worst(errors);
        Ok(Verdict { error, row_error, tolerance: self.tolerance(device.caps()) })
    }

    fn tolerance(&self, caps: &Caps) -> f64 {
        match (self.precision, self.rounding) {
            (Precision::Exact, _) | (_, Rounding::None) => 1e-4,
            (Precision::Fast, Rounding::Int8) if caps.rounds_to_int8 => 3e-2,
            (Precision::Fast, Rounding::Int8Cache) => 3e-2,
            (Precision::Fast, _) => 5e-3,
        }
    }
}

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut table = CaseList(vec![]);
    rows::cases(&mut table);
    linear::cases(&mut table);
    fp8::cases(&mut table);
    attention::cases(&mut table);
    masks::cases(&mut table);
    encoders::cases(&mut table);
    delta_net::cases(&mut table);
    mamba::cases(&mut table);
    latent::cases(&mut table);
    experts::cases(&mut table);
    lora::cases(&mut table);
    sampling::cases(&mut table);
    logit_edits::cases(&mut table);
    images::cases(&mut table);
    table.0
}

/// Runs the cases whose name starts with `prefix` on every path of `device`, and describes each
/// failure. This is the body of every back end's conformance test.
pub fn failures(device: Arc<dyn Device>, prefix: &str) -> Result<Vec<String>> {
    failures_within(device, prefix, |_| Coverage::EveryPath)
}

/// Which of a device's kernel paths a case runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// On the device's default path and on each fallback path.
    EveryPath,
    /// On the default path only.
    OwnPath,
    /// Nowhere.
    NoPath,
}

/// Like [`failures`], for a device that is too slow to run every case on every path.
pub fn failures_within(
    device: Arc<dyn Device>,
    prefix: &str,
    coverage: impl Fn(&Case) -> Coverage,
) -> Result<Vec<String>> {
    let mut paths = device.fallback_paths()?;
    paths.insert(0, device);
    let selected: Vec<_> =
        cases().into_iter().filter(|case| case.name.starts_with(prefix)).collect();
    if selected.is_empty() {
        return Ok(vec![format!("no case starts with `{prefix}`")]);
    }
    let mut failures = vec![];
    for case in selected.into_iter().filter(|case| coverage(case) != Coverage::NoPath) {
        let expected = case.expected()?;
        for path in if coverage(&case) == Coverage::OwnPath { &paths[..1] } else { &paths } {
            let problem = match case.check(path, &expected) {
                Ok(verdict) if verdict.passed() => continue,
                Ok(verdict) => verdict.to_string(),
                Err(error) => error.to_string(),
            };
            failures.push(format!("{} on {}: {problem}", case.name, path.caps().path));
        }
    }
    Ok(failures)
}

type HarnessBody = dyn Fn(&mut Harness) -> Result<()> + Send + Sync;

struct CaseList(Vec<Case>);

impl CaseList {
    /// Adds a case in both precisions.
    fn both(
        &mut self,
        name: &str,
        rounding: Rounding,
        body: impl Fn(&mut Harness) -> Result<()> + Send + Sync + 'static,
    ) {
        let body: Arc<HarnessBody> = Arc::new(body);
        self.add(format!("{name}/fast"), Precision::Fast, rounding, Arc::clone(&body));
        self.add(format!("{name}/exact"), Precision::Exact, rounding, body);
    }

    /// Adds a case in fast precision only. This is for cases that probe a tile size or a threshold,
    /// and for ops that ignore the precision.
    fn fast(
        &mut self,
        name: &str,
        rounding: Rounding,
        body: impl Fn(&mut Harness) -> Result<()> + Send + Sync + 'static,
    ) {
        self.add(format!("{name}/fast"), Precision::Fast, rounding, Arc::new(body));
    }

    fn add(
        &mut self,
        name: String,
        precision: Precision,
        rounding: Rounding,
        run: Arc<HarnessBody>,
    ) {
        let body = move |device: &Arc<dyn Device>, repeat| {
            let mut harness = Harness::new(device.as_ref(), precision, repeat);
            run(&mut harness).map(|()| harness.into_observations())
        };
        self.0.push(Case { name, precision, rounding, body: Arc::new(body) });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn a_case_fails_for_one_wrong_row_or_for_bits_that_change() {
        let device: Arc<dyn Device> = Arc::new(Oracle::default());
        // The first row's value on the oracle, and then on each of the device's two runs.
        for (first_rows, passes) in
            [([1.0, 1.001, 1.001], true), ([1.0, 1.15, 1.15], false), ([1.0, 1.0, 1.001], false)]
        {
            let runs = AtomicUsize::new(0);
            let case =
                Case::of_rows("rows".into(), Precision::Fast, Rounding::Half, 32, move |_, _| {
                    let mut values = vec![1.0; 1000 * 32];
                    values[..32].fill(first_rows[runs.fetch_add(1, Ordering::Relaxed)]);
                    Ok(values)
                });
            let verdict = case.check(&device, &case.expected().unwrap()).unwrap();
            assert_eq!(verdict.passed(), passes, "{first_rows:?}: {verdict:?}");
        }
    }
}
