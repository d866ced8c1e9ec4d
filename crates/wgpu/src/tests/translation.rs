//! No test runs on Metal or DX12, but the kernels must at least translate to their languages.

use std::collections::{BTreeSet, HashSet};

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use quantmill_graph::{Bucket, Limits};

use super::programs::hybrid;
use crate::adapter::{CoopMatrices, Path};
use crate::bucket::PhasedBucket;
use crate::executable::WgpuExecutable;
use crate::preprocess::preprocess;
use crate::shader::Shader;

/// Between them, these and [`hybrid`] reach every kernel and every kind of decoder.
const CASES: &[&str] = &[
    "attention/by-row/tower/fast",
    "attention/head-norms/",
    "attention/long/fast",
    "attention/q8_0-cache/outlier-channel/",
    "embed/",
    "experts/act-order/fast",
    "experts/mixed-formats/",
    "head-linear/Q5_0/",
    "latent-attention/20-heads/fast",
    "linear/Q4_K/",
    "linear/fused/three-formats/",
    "low-rank/fused/wide-feed-forward/",
    "image/attention/143x40/",
    "image/group-norm/3/",
    "mamba/row-slots/apart/exact",
    "route/biased-sigmoid/",
    "route/groups/best-two/fast",
    "rows/activate/67/",
    "rows/layer-norm/384/",
    "rows/pool/67/",
    "rows/text-and-patches/67/",
    "sample/all-filters/37/",
    "sample/log-prob/3/",
    "sample/processed-and-ranked/7/",
];

/// Translates a kernel as a GPU gets it, and returns the workgroup memory that it takes.
fn translate(Shader { file, constants }: Shader) -> Result<u32, Box<dyn std::error::Error>> {
    let text = &preprocess(&Shader { file, constants: constants.with("ROLLED", false) })?.text;
    let module = naga::front::wgsl::parse_str(text)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;

    // Metal's cooperative matrices have a side of 8.
    if !text.contains("coop_mat16x16") {
        let options = msl::Options { lang_version: (3, 0), ..Default::default() };
        let (_, metal) = msl::write_string(&module, &info, &options, &Default::default())?;
        metal.entry_point_names[0].clone()?;
    }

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
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    let shared = variables.filter(|variable| variable.space == naga::AddressSpace::WorkGroup);
    Ok(shared.map(|variable| module.types[variable.ty].inner.size(module.to_ctx())).sum())
}

#[test]
fn kernels_translate_to_msl_and_hlsl() {
    let Some(device) = super::shared() else { return };
    for prefix in CASES {
        super::failures(device.clone(), prefix);
    }
    let mut shaders = HashSet::<Shader>::from_iter(device.pipelines.shaders());
    let limits = Limits { tokens: 128, sequences: 8, outputs: 8, images: 0, context: 4096 };
    let matrices = |side| Some(CoopMatrices { side, widths: [32; 2] });
    for matrices in [None, matrices(8), matrices(16)] {
        let held = device.held_to(Path { subgroups: matrices.is_some(), matrices });
        let mut steps = WgpuExecutable::new(held, hybrid(&device).unwrap(), limits).unwrap();
        let decode = Bucket {
            tokens: 8,
            outputs: 8,
            decodes: 4,
            decode_rows: 2,
            context: 4096,
            ..Bucket::default()
        };
        for counts in [decode, Bucket { tokens: 128, query_tiles: 4, decodes: 0, ..decode }] {
            shaders.extend(steps.shaders(PhasedBucket { counts, phase: None }).unwrap());
        }
    }

    let files = BTreeSet::from_iter(shaders.iter().map(|shader| shader.file));
    assert_eq!(files.len(), if device.path.matrices.is_some() { 35 } else { 33 }, "{files:?}");
    for shader in shaders {
        let bytes =
            translate(shader.clone()).unwrap_or_else(|error| panic!("{error:?} in {shader:?}"));
        let limit = device.gpu.limits.max_compute_workgroup_storage_size;
        assert!(bytes <= limit, "{bytes} bytes of workgroup memory in {shader:?}");
    }
}
