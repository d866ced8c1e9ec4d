use std::io::Write;
use std::sync::Arc;

use quantmill_graph::conformance::{Case, Coverage, failures_within};

use crate::only_path;

/// An emulator takes minutes over these, so it runs every third case. Their code is the same for
/// all instruction sets, but for the vector operations.
const SLOW: &[&str] = &["attention", "delta-net", "experts", "image", "latent-attention", "mamba"];

fn failures(prefix: &str) -> Vec<String> {
    // An odd count, so that work divides unevenly on any machine.
    let cpu = crate::cpu(3);
    let own_path_only = only_path(&cpu);
    let is_sampled = own_path_only && SLOW.contains(&prefix);
    if is_sampled {
        // The harness would swallow `eprintln!`.
        let _ = writeln!(std::io::stderr(), "SKIPPED: two in three cases of `{prefix}`");
    }
    let sample: Vec<_> = (quantmill_graph::conformance::cases().into_iter())
        .filter(|case| case.name.starts_with(prefix))
        .step_by(if is_sampled { 3 } else { 1 })
        .map(|case| case.name)
        .collect();
    let coverage = |case: &Case| match own_path_only {
        true if sample.contains(&case.name) => Coverage::OwnPath,
        true => Coverage::NoPath,
        false => Coverage::EveryPath,
    };
    failures_within(Arc::new(cpu), prefix, coverage).unwrap()
}

macro_rules! families {
    ($($test:ident: $prefix:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_eq!(failures($prefix), [""; 0]);
        }
    )*

        #[test]
        fn every_case_is_in_a_family() {
            for case in quantmill_graph::conformance::cases() {
                let known = [$($prefix),*].iter().any(|prefix| case.name.starts_with(prefix));
                assert!(known, "no test runs {}", case.name);
            }
        }
    };
}

families! {
    lookups_match_the_oracle: "embed",
    row_ops_match_the_oracle: "rows",
    matmuls_match_the_oracle: "linear",
    adapters_match_the_oracle: "low-rank",
    attention_matches_the_oracle: "attention",
    delta_net_matches_the_oracle: "delta-net",
    mamba_matches_the_oracle: "mamba",
    short_convolutions_match_the_oracle: "short-convolution",
    latent_attention_matches_the_oracle: "latent-attention",
    products_for_each_head_match_the_oracle: "head-linear",
    routing_matches_the_oracle: "route",
    experts_match_the_oracle: "experts",
    image_ops_match_the_oracle: "image",
    sampling_matches_the_oracle: "sample",
}
