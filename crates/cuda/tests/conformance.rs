//! The conformance table, on the first card if there is one.

use std::io::Write;
use std::sync::Arc;

use quantmill_cuda::{Cuda, Options};
use quantmill_graph::conformance;

#[test]
fn every_case_agrees_with_the_oracle() {
    let nvrtc_roots = std::env::var_os("QUANTMILL_NVRTC").map(Into::into).into_iter().collect();
    let cache_dir = Some(env!("CARGO_TARGET_TMPDIR").into());
    match Cuda::open(0, &Options { cache_dir, nvrtc_roots }) {
        Ok(device) => assert_eq!(conformance::failures(Arc::new(device), "").unwrap(), [""; 0]),
        Err(error) => {
            let required = std::env::var("QUANTMILL_TEST_DEVICES").unwrap_or_default();
            assert!(!required.split(',').any(|device| device == "cuda"), "{error}");
            writeln!(std::io::stderr(), "skipped: {error}").unwrap();
        }
    }
}
