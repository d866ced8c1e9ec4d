//! These run on the first adapter, which in CI is Mesa's lavapipe.

mod fallback;
mod invariance;
mod limits;
mod programs;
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

/// A software adapter skips the cases with one of these in their names, except for [`SAMPLES`].
const SLOW: &[&str] = &[
    "/13500x32/",
    "/34000x1056/",
    "/4100x1024/",
    "/512/",
    "/530x2080/",
    "/clamped-swiglu/",
    "/four-outputs/",
    "/output-gate/",
    "/projected/",
    "/relu-squared/1856/",
    "/sinks/",
    "/two-feed-forwards/",
    "/uneven-splits/",
    "/value-norm/",
    "attention/by-row/",
    "attention/drafts/",
    "attention/q8_0-cache/",
    "attention/shared/",
    "delta-net/",
    "experts/act-order/",
    "experts/biased/",
    "experts/one-gated-expert/",
    "experts/wide/",
    "fused/post-norm/",
    "latent-attention/",
    "linear/encoder/",
    "mamba/",
    "route/expert-scales/",
    "route/logit-bias/",
];

const SAMPLES: &[(&str, Coverage)] = &[
    ("attention/by-row/images/fast", Coverage::OwnPath),
    ("attention/by-row/tower/fast", Coverage::EveryPath),
    ("attention/drafts/long/fast", Coverage::OwnPath),
    ("attention/output-gate/long/fast", Coverage::OwnPath),
    ("attention/q8_0-cache/outlier-channel/fast", Coverage::OwnPath),
    ("attention/shared/window/fast", Coverage::OwnPath),
    ("attention/sinks/window/fast", Coverage::OwnPath),
    ("attention/value-norm/512/fast", Coverage::OwnPath),
    ("delta-net/chunks/fast", Coverage::EveryPath),
    ("delta-net/grouped/exact", Coverage::OwnPath),
    ("delta-net/in-place/ragged/exact", Coverage::OwnPath),
    ("delta-net/no-memory/exact", Coverage::OwnPath),
    ("delta-net/row-slots/in-place/exact", Coverage::OwnPath),
    ("delta-net/snapshot/exact", Coverage::OwnPath),
    ("experts/act-order/fast", Coverage::OwnPath),
    ("experts/clamped-swiglu/fast", Coverage::OwnPath),
    ("latent-attention/20-heads/fast", Coverage::OwnPath),
    ("latent-attention/drafts/fast", Coverage::EveryPath),
    ("linear/encoder/erf-gelu/fast", Coverage::OwnPath),
    ("mamba/in-place/ragged/fast", Coverage::EveryPath),
    ("mamba/row-slots/apart/exact", Coverage::OwnPath),
    ("mamba/snapshot/exact", Coverage::OwnPath),
    ("route/expert-scales/fast", Coverage::OwnPath),
];

/// A software adapter takes seconds to compile each case, so it runs a subset. Every format runs in
/// linear ops and embeddings on the adapter's own path. Experts and the fallback paths dequantise
/// with the same code, and so do linear ops in exact precision, so they get one format of each
/// family. Exact precision has the same kernels on all paths, so it runs once.
fn software_coverage(Case { name, .. }: &Case) -> Coverage {
    if let Some(&(_, coverage)) = SAMPLES.iter().find(|(sample, _)| sample == name) {
        return coverage;
    }
    let format = name.split('/').nth(1).and_then(|name| name.parse().ok());
    let is_rare =
        format.is_some_and(|it| ![Format::F16, Format::Q4_K, Format::Q8_2F].contains(&it));
    let shares_code =
        name.starts_with("experts/") || name.starts_with("linear/") && name.ends_with("/exact");
    if SLOW.iter().any(|part| name.contains(part)) || is_rare && shares_code {
        Coverage::NoPath
    } else if is_rare || name.ends_with("/exact") {
        Coverage::OwnPath
    } else {
        Coverage::EveryPath
    }
}

fn failures(device: Wgpu, prefix: &str) -> Vec<String> {
    let coverage = if device.software { software_coverage } else { |_: &Case| Coverage::EveryPath };
    let is_skipped =
        |case: &&Case| case.name.starts_with(prefix) && coverage(case) == Coverage::NoPath;
    if let skipped @ 1.. = conformance::cases().iter().filter(is_skipped).count() {
        skip(format_args!("{skipped} cases of `{prefix}`, on a software adapter"));
    }
    conformance::failures_within(Arc::new(device), prefix, coverage).unwrap()
}

#[test]
fn every_sample_is_a_case() {
    let cases = conformance::cases();
    for (sample, _) in SAMPLES {
        assert!(cases.iter().any(|case| case.name == *sample), "{sample}");
    }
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
    mamba_agrees_with_the_oracle: "mamba/",
    short_convolutions_agree_with_the_oracle: "short-convolution/",
    latent_attention_agrees_with_the_oracle: "latent-attention/",
    products_for_each_head_agree_with_the_oracle: "head-linear/",
    embedding_agrees_with_the_oracle: "embed/",
    experts_agree_with_the_oracle: "experts/",
    images_agree_with_the_oracle: "image/",
    products_agree_with_the_oracle: "linear/",
    routing_agrees_with_the_oracle: "route/",
    row_ops_agree_with_the_oracle: "rows/",
    sampling_agrees_with_the_oracle: "sample/",
}
