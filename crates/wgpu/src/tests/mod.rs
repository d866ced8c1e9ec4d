//! These run on the first adapter, which in CI is Mesa's lavapipe.

mod limits;
mod translation;

use std::io::Write;
use std::sync::{Arc, LazyLock};

use quantmill_graph::conformance::{self, Case};
use quantmill_quant::Format;

use crate::{Options, Wgpu};

/// A device of the test's own, or a visible skip.
fn open(options: &Options) -> Option<Wgpu> {
    let device = Wgpu::open(0, options);
    if let Err(error) = &device {
        let required = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
        assert!(!required.split(',').any(|name| name == "wgpu"), "{error}");
        let _ = writeln!(std::io::stderr(), "SKIPPED: {error}");
    }
    device.ok()
}

/// One device for most tests, so that they share compiled kernels.
fn shared() -> Option<Wgpu> {
    static DEVICE: LazyLock<Option<Wgpu>> = LazyLock::new(|| open(&Options::default()));
    DEVICE.clone()
}

/// Every case runs on the adapter's own path. A software adapter takes seconds to compile each, so
/// there the lesser paths, which share its decoders, get one format of each family.
fn failures(device: Wgpu, prefix: &str) -> Vec<String> {
    let (software, kept) = (device.software, [Format::F16, Format::Q4_K, Format::Q8_2F]);
    let repeats = |case: &Case| {
        let swept = case.name.split('/').nth(1).and_then(|name| name.parse().ok());
        software && swept.is_some_and(|format| !kept.contains(&format))
    };
    conformance::failures_sparing(Arc::new(device), prefix, repeats).unwrap()
}

macro_rules! conforms {
    ($($test:ident: $prefix:literal,)*) => {
        $(#[test]
        fn $test() {
            let Some(device) = shared() else { return };
            assert_eq!(failures(device, $prefix), [""; 0]);
        })*

        #[test]
        fn every_case_is_in_one_of_these_tests() {
            for case in conformance::cases() {
                assert!([$($prefix),*].iter().any(|it| case.name.starts_with(it)), "{}", case.name);
            }
        }
    };
}

conforms! {
    adapters_agree_with_the_oracle: "low-rank/",
    attention_agrees_with_the_oracle: "attention/",
    embedding_agrees_with_the_oracle: "embed/",
    experts_agree_with_the_oracle: "experts/",
    pictures_agree_with_the_oracle: "picture/",
    products_agree_with_the_oracle: "linear/",
    routing_agrees_with_the_oracle: "route/",
    row_ops_agree_with_the_oracle: "rows/",
    sampling_agrees_with_the_oracle: "sample/",
}
