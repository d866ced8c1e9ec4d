//! A model of the tester's choosing on every device, for sizes that no fixture has.

use std::sync::Arc;

use quantmill::Precision;
use quantmill_engine::EngineConfig;
use quantmill_models::Head;

use crate::{DEVICES, assert_close, blueprint, scores, skip};

#[test]
fn a_named_model_has_the_cpus_exact_logits_on_every_device() {
    let Some(path) = std::env::var_os("QUANTMILL_MODEL") else {
        return skip("comparing devices on a full-size model needs QUANTMILL_MODEL");
    };
    let prompt: Vec<u32> = (0..140).map(|at| at * 37 % 251).collect();
    let mut expected = None;
    for (id, device) in DEVICES.iter() {
        let loaded = blueprint(path.as_ref()).load(Arc::clone(device), |_| {}).unwrap();
        let logits = |precision, step| {
            let config = EngineConfig {
                step_tokens: Some(step),
                ..EngineConfig::new(Head::Logits, precision, prompt.len())
            };
            scores(&loaded, &config, &[&prompt]).remove(0)
        };
        let exact = logits(Precision::Exact, prompt.len());
        let expected = expected.get_or_insert_with(|| exact.clone());
        assert_close(&exact, expected, 1e-4, &format!("{id}, exact"));
        let tolerance = if device.caps().rounds_to_int8 { 3e-2 } else { 5e-3 };
        // Full tiles, a small batch, and single tokens: 139 is 138 + 1.
        for step in [prompt.len(), 23] {
            assert_close(
                &logits(Precision::Fast, step),
                expected,
                tolerance,
                &format!("{id}, steps of {step}"),
            );
        }
    }
}
