//! No test runs on Metal or DX12, but the kernels must at least translate to their languages.

use std::collections::BTreeSet;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::preprocess::preprocess;
use crate::shader::Shader;

/// Between them, these reach every kernel and every kind of decoder.
const CASES: &[&str] = &[
    "attention/head-norms/",
    "attention/long/fast",
    "embed/",
    "experts/mixed-formats/",
    "linear/fused/three-formats/",
    "low-rank/fused/wide-feed-forward/",
    "image/attention/143x40/",
    "image/group-norm/3/",
    "route/biased-sigmoid/",
    "rows/elementwise/67/",
    "sample/all-filters/37/",
    "sample/log-prob/3/",
    "sample/processed-and-ranked/7/",
];

fn translate(text: &str) -> Result<(), Box<dyn std::error::Error>> {
    let module = naga::front::wgsl::parse_str(text)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default())?;
    metal.entry_point_names[0].clone()?;

    // DX12 has no cooperative matrices.
    if !text.contains("coop_mat") {
        let options = hlsl::Options {
            shader_model: hlsl::ShaderModel::V6_0,
            immediates_target: Some(Default::default()),
            ..Default::default()
        };
        let (mut out, pipeline) = (String::new(), Default::default());
        let direct =
            hlsl::Writer::new(&mut out, &options, &pipeline).write(&module, &info, None)?;
        direct.entry_point_names[0].clone()?;
    }
    Ok(())
}

#[test]
fn kernels_translate_to_msl_and_hlsl() {
    let Some(device) = super::shared() else { return };
    for prefix in CASES {
        super::failures(device.clone(), prefix);
    }
    let mut files = BTreeSet::new();
    for Shader { file, constants } in device.pipelines.shaders() {
        // As a GPU gets it, and with the matrices that Metal has.
        let shader = Shader { file, constants: constants.with("ROLLED", false) };
        let text = preprocess(&shader).unwrap().text;
        if !text.contains("coop_mat16x16") {
            translate(&text).unwrap_or_else(|error| panic!("{error:?} in {shader:?}"));
        }
        files.insert(file);
    }
    assert_eq!(files.len(), if device.path.matrices.is_some() { 24 } else { 21 }, "{files:?}");
}
