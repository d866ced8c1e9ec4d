//! These run on the first adapter, which in CI is Mesa's lavapipe.

mod fallback;
mod limits;
mod translation;
mod warm_up;

use std::io::Write;
use std::sync::{Arc, LazyLock};

use quantmill_graph::conformance::{self, Case, Coverage};
use quantmill_quant::Format;

use crate::{Options, Wgpu};

/// A device of the test's own, or a visible skip.
fn open(options: &Options) -> Option<Wgpu> {
    let device = Wgpu::open(0, options);
    if let Err(error) = &device {
        let required = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
        assert!(!required.split(',').any(|name| name == "wgpu"), "{error}");
        skip(error);
    }
    device.ok()
}

/// The harness would swallow `eprintln!`.
fn skip(what: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {what}");
}

/// One device for the short tests, so that they share compiled kernels.
fn shared() -> Option<Wgpu> {
    static DEVICE: LazyLock<Option<Wgpu>> = LazyLock::new(|| open(&Options::default()));
    DEVICE.clone()
}

/// A software adapter takes seconds to compile each case, so it runs a subset. Every format runs in
/// linear ops and embeddings on the adapter's own path. Experts and the fallback paths dequantise
/// with the same code, so they get one format of each family. Exact precision has the same kernels
/// on all paths, so it runs once.
fn failures(device: Wgpu, prefix: &str) -> Vec<String> {
    let (software, kept) = (device.software, [Format::F16, Format::Q4_K, Format::Q8_2F]);
    let reach = |case: &Case| match case.name.split('/').nth(1).and_then(|name| name.parse().ok()) {
        Some(format) if software && !kept.contains(&format) => {
            if prefix == "experts/" {
                Coverage::NoPath
            } else {
                Coverage::OwnPath
            }
        }
        _ if software && case.name.ends_with("/exact") => Coverage::OwnPath,
        _ => Coverage::EveryPath,
    };
    if software && prefix == "experts/" {
        skip("experts in most formats, on a software adapter");
    }
    conformance::failures_within(Arc::new(device), prefix, reach).unwrap()
}

macro_rules! conforms {
    ($($test:ident: $prefix:literal,)*) => {
        $(#[test]
        fn $test() {
            // Lavapipe compiles one kernel at a time for each device.
            let Some(device) = open(&Options::default()) else { return };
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
    delta_net_agrees_with_the_oracle: "delta-net/",
    embedding_agrees_with_the_oracle: "embed/",
    experts_agree_with_the_oracle: "experts/",
    images_agree_with_the_oracle: "image/",
    products_agree_with_the_oracle: "linear/",
    routing_agrees_with_the_oracle: "route/",
    row_ops_agree_with_the_oracle: "rows/",
    sampling_agrees_with_the_oracle: "sample/",
}
