use std::sync::Arc;

use quantmill_graph::conformance::{Coverage, failures_within};

use crate::only_path;

macro_rules! families {
    ($($test:ident: $prefix:literal,)*) => {$(
        #[test]
        fn $test() {
            // An odd count, so that work divides unevenly on any machine.
            let cpu = crate::cpu(3);
            let own_path_only = only_path(&cpu);
            let coverage = if own_path_only { Coverage::OwnPath } else { Coverage::EveryPath };
            assert_eq!(failures_within(Arc::new(cpu), $prefix, |_| coverage).unwrap(), [""; 0]);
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
