//! Conformance cases cut across two devices in every way, and the library on a list of devices.

use std::sync::Arc;

use quantmill::internal::backends;
use quantmill::{ErrorKind, Model, ModelOptions, Precision};
use quantmill_graph::Device;
use quantmill_graph::conformance::{self, Case};
use quantmill_placement::trials;

use crate::refusals::assert_refused;
use crate::{ALL_DEVICES, device_options, fixture, open};

/// Holds the placements whose names contain `placements` to the oracle.
fn check(first: &Arc<dyn Device>, placements: &str, is_wanted: impl Fn(&str) -> bool) {
    let host = backends::open_host(&device_options()).unwrap();
    let mut spreads = trials(&[Arc::clone(first), host]);
    spreads.retain(|spread| spread.caps().path.contains(placements));
    let mut cases: Vec<Case> =
        [conformance::cases(), quantmill_models::conformance::cases()].concat();
    cases.retain(|case| is_wanted(&case.name));
    assert!(!cases.is_empty() && !spreads.is_empty());
    for case in cases {
        let expected = case.expected().unwrap();
        for spread in &spreads {
            let (verdict, caps) = (case.check(spread, &expected).unwrap(), spread.caps());
            assert!(verdict.passed(), "{} on {}, {}: {verdict}", case.name, caps.id, caps.path);
        }
    }
}

#[test]
fn dense_sparse_and_hybrid_models_have_the_oracles_logits_under_any_placement() {
    let exact = ["llama", "gpt_oss", "qwen3_5_moe", "gemma4"].map(|it| format!("model/{it}/exact"));
    for (id, device) in ALL_DEVICES.iter() {
        let wanted = if *id == "wgpu" { &exact[2..3] } else { &exact[..] };
        check(device, "", |name| wanted.iter().any(|it| it == name));
    }
}

#[test]
fn experts_keep_their_column_orders_under_any_placement() {
    for (_, device) in ALL_DEVICES.iter() {
        check(device, "", |name| name == "experts/act-order/exact");
    }
}

#[test]
fn a_gpu_reads_every_kind_of_codes_and_scales_as_it_is_streamed() {
    let formats = [
        "BF16", "Q8_0", "Q4TP", "Q5_1", "Q2_K", "IQ3_S", "MXFP4", "NVFP4", "F8_E4M3", "F8_B128",
        "F8_B32", "S4_G64", "Z4_G16", "Z4_G128", "A4F_G128",
    ];
    let starts = formats.map(|format| format!("linear/{format}/"));
    for (_, gpu) in &ALL_DEVICES[1..] {
        check(gpu, "streamed", |name| {
            name.ends_with("/fast") && starts.iter().any(|it| name.starts_with(it))
        });
    }
}

#[test]
fn the_library_spreads_a_model_only_over_a_list() {
    for (id, _) in &ALL_DEVICES[1..] {
        let generate = |devices: &str, memory| {
            let mut options = ModelOptions::default();
            (options.context, options.memory) = (Some(16), memory);
            options.precision = Precision::Exact;
            let model = Model::load_with(&open(devices), fixture("llama"), &options)?;
            let mut how = model.default_options();
            (how.max_tokens, how.seed) = (Some(5), Some(1));
            let text = model.complete("ab", &how)?.collect::<quantmill::Result<String>>()?;
            Ok((text, model.placement().to_owned()))
        };
        let (expected, _) = generate("cpu", None).unwrap();
        assert_refused(
            generate(id, Some(MEMORY)),
            ErrorKind::OutOfMemory,
            "under the memory limit",
        );
        let (text, placement) = generate(&format!("{id},cpu"), Some(MEMORY)).unwrap();
        assert!(text == expected && placement.contains("cpu holds the weights of"), "{placement}");
    }
}

/// Too little for the whole of the model, and enough for its KV cache.
const MEMORY: usize = 70 << 10;
