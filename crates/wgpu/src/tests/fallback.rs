//! A driver that cannot compile some kernels.

use std::sync::{Arc, Mutex};

use quantmill_graph::{Device, conformance};

use super::open;
use crate::Options;

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if record.target().starts_with("quantmill") {
            self.0.lock().unwrap().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

#[test]
fn a_kernel_that_fails_to_compile_leads_to_a_lesser_path_and_a_warning() {
    static WARNINGS: Warnings = Warnings(Mutex::new(vec![]));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let Some(best) = open(&Options::default()) else { return };
    let best = best.caps().path.as_str();
    if !best.starts_with("matrices") {
        return super::skip("falling back needs an adapter with cooperative matrices");
    }
    let case = conformance::cases().into_iter().find(|case| case.name == "attention/window/fast");
    let case = case.unwrap();
    let expected = case.expected().unwrap();

    // The probe runs a matmul, and only the case's first long step runs prefill attention.
    for (broken_kernels, fall_back, opens_on, passes, warnings) in [
        (&[][..], true, best, true, 0),
        (&["matmul_coop"], true, "subgroups", true, 1),
        (&["attention_prefill"], true, best, true, 1),
        (&["attention_prefill"], false, best, false, 0),
    ] {
        let options = Options { broken_kernels, fall_back, ..Options::default() };
        let device: Arc<dyn Device> = Arc::new(open(&options).unwrap());
        assert_eq!(device.caps().path, opens_on, "{options:?}");
        let verdict = case.check(&device, &expected);
        assert_eq!(verdict.is_ok_and(|verdict| verdict.passed()), passes, "{options:?}");
        let said = std::mem::take(&mut *WARNINGS.0.lock().unwrap());
        assert_eq!(said.len(), warnings, "{options:?}: {said:?}");
        assert!(said.iter().all(|it| it.contains("takes the slower subgroups ones")), "{said:?}");
    }
}
