//! Compiles the kernel variants without a card: every format in every kernel that dequantises
//! weights, and every tile size and epilogue in one format.

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;

use quantmill_graph::{
    Activation, ConvWindow, DeltaHeads, Element, ExpertGroups, Heads, ImageShape, MambaHeads, Mask,
    PaddingMode, QueryGrowth, Rows, Scoring,
};
use quantmill_quant::{Format, Shape};
use rayon::prelude::*;

use super::attention_kernels::{self, Decode, Options};
use super::convolution::Variant;
use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight, Input};
use super::images::{self, Elements};
use super::latent::LatentLaunch;
use super::matvec::Matvec;
use super::norm::{NormKind, RowNorm};
use super::panels::Panels;
use super::route::Selector;
use super::rows::{self, Move};
use super::tiling::{Tiling, quickest_panels};
use super::{
    delta_net, embed, epilogue, exact, experts, head_linear, lora, mamba, matmul, norm, sampling,
    transfer,
};
use crate::hardware::Hardware;
use crate::kernel::{Kernel, SOURCES};
use crate::layout::{Codec, Matrix};
use crate::nvrtc::Nvrtc;

const ADD: Epilogue = Epilogue::Add { residual: 0, scale: 1.0, column_scales: 0 };

fn gemm(formats: &[Format], epilogue: Epilogue) -> Gemm {
    let shape = Shape::matrix(4096, 4096);
    let weight = |&format| GemmWeight::plain(format, Matrix::new(Codec::of(format), shape), 0);
    let input =
        Input { norm_weight: u64::from(formats.len() > 1), ..Input::plain(0, shape.columns) };
    Gemm { input, weights: formats.iter().map(weight).collect(), epilogue }
}

fn variants(hardware: Hardware) -> HashSet<Kernel> {
    let mut kernels = HashSet::new();
    let after_matvec = |matvec: &Matvec, gemm: &Gemm| {
        matvec.after(hardware.unshared_bytes(), hardware, gemm.input).0
    };
    let groups = Some(ExpertGroups { count: 8, kept: 4, ranked_by: 2 });
    let selectors = [
        Selector { experts: 128, scoring: Scoring::Softmax, groups: None, is_biased: false },
        Selector { experts: 256, scoring: Scoring::Sigmoid, groups, is_biased: true },
    ];
    let mut linear = |gemm: Gemm, counts: &[usize]| {
        for &rows in counts {
            let panels = Panels { experts: 1, ..Panels::dense(rows) };
            let tiling = Tiling::choose(hardware, &gemm, panels);
            let span = tiling.band_length * if gemm.weights.len() > 1 { 2 } else { 1 };
            match Matvec::dense(hardware, &gemm, rows) {
                Some(matvec) => kernels.extend([after_matvec(&matvec, &gemm)]),
                None => kernels.extend(
                    [tiling, Tiling { span, ..tiling }]
                        .map(|it| matmul::kernel(hardware, &gemm, it, rows <= 64)),
                ),
            }
        }
    };
    for format in Format::sampled() {
        linear(gemm(&[format], Epilogue::Separate), &[1, 64]);
    }
    let (q4, q6) = (Format::Q4_K, Format::Q6_K);
    linear(gemm(&[q4, q4, q6], Epilogue::Separate), &[1, 2048]);
    linear(gemm(&[q6, q4, Format::Q8_0, Format::F32], Epilogue::Separate), &[1]);
    linear(gemm(&[q4, q4], Epilogue::Gate), &[1, 2, 8, 16, 32, 64, 2048]);
    linear(gemm(&[q6], ADD), &[1, 512, 2048]);
    let mut post_normed = gemm(&[q4, q4, q6], Epilogue::Separate);
    (post_normed.input.prologue.columns, post_normed.input.columns) = (5376, 5376);
    let mut layer_normed = post_normed.input;
    layer_normed.prologue.kind = NormKind::Layer as u64;
    post_normed.input.prologue.kind = NormKind::Post as u64;
    linear(post_normed.clone(), &[1]);
    let mut small = gemm(&[q4], ADD);
    (small.weights[0].matrix.matrix_bytes, small.input.row_weights) = (1, 1);
    linear(small.clone(), &[32]);
    small.input.prologue = RowNorm::gate_only(1, 1);
    linear(small, &[1]);
    kernels.extend(
        [post_normed.input, layer_normed].map(|it| matmul::pack_input(it, Panels::dense(32), 1)),
    );
    for (gemm, rows) in [(gemm(&[q4], ADD), 1), (gemm(&[q6], ADD), 2048)] {
        let hardware = Hardware { deterministic: true, ..hardware };
        let tiling = Tiling::choose(hardware, &gemm, Panels::dense(rows));
        kernels.insert(matmul::kernel(hardware, &gemm, tiling, false));
    }

    for format in [Format::BF16, Format::Q8_0, Format::F8_E4M3, Format::F8_B128] {
        let mut wide = gemm(&[format], ADD);
        wide.weights[0].takes_fp8_input = true;
        let panels = quickest_panels(hardware, std::slice::from_ref(&wide), 4608);
        let tiling = Tiling::choose(hardware, &wide, panels);
        kernels.insert(matmul::kernel(hardware, &wide, tiling, false));
        kernels.insert(matmul::pack_input(wide.input, panels, 1));
        kernels.insert(matmul::pack_again(wide.input, panels));
    }

    for format in Format::sampled() {
        kernels.extend([embed::kernel(format), exact::kernel(format, 1, false)]);
        kernels.extend(crate::streaming::kernel(format));
    }
    for gemm in [gemm(&[q4, q4], Epilogue::Gate), gemm(&[q4], Epilogue::Activate), gemm(&[q6], ADD)]
    {
        let matvec = Matvec::experts(hardware, &gemm, [1, 2], false).unwrap();
        kernels.insert(after_matvec(&matvec.selecting(Some(selectors[0])), &gemm));
        kernels.extend([
            matmul::pack_input(gemm.input, Panels::dense(128), 8),
            epilogue::kernel(gemm.epilogue, 4, [4, 1]),
        ]);
    }
    let gate_and_up = gemm(&[q4, q4], Epilogue::Gate);
    let matvec = Matvec::experts(hardware, &gate_and_up, [1, 2], false).unwrap();
    kernels.insert(after_matvec(&matvec.with_own_inputs(), &gate_and_up));
    for mut gemm in [gemm(&[q4, q4], Epilogue::Gate), gemm(&[q6], ADD)] {
        (gemm.weights[0].lora.rank, gemm.weights[0].biased_experts) = (16, true);
        let matvecs =
            [Matvec::dense(hardware, &gemm, 1), Matvec::experts(hardware, &gemm, [1, 2], true)];
        kernels.extend(matvecs.map(|it| after_matvec(&it.unwrap(), &gemm)));
        let tiling = Tiling::choose(hardware, &gemm, Panels::dense(2048));
        kernels.extend([
            matmul::kernel(hardware, &gemm, tiling, false),
            lora::shrink_mma(gemm.input, gemm.weights.len()),
        ]);
        let shrinks = [(1, false), (32, true), (2048, true)];
        kernels.extend(
            shrinks.map(|(rows, after_gemm)| lora::shrink(hardware, gemm.input, rows, after_gemm)),
        );
        kernels.extend([1, 8].map(|rows| lora::expand(gemm.epilogue, 1, rows, 4)));
    }
    kernels.extend(attention_variants(hardware));
    let heads = DeltaHeads { key: 16, value: 48, tiled: true };
    kernels.extend(
        delta_net::chunked(heads)
            .into_iter()
            .chain([false, true].map(|it| delta_net::recurrent(heads, it))),
    );
    let heads = MambaHeads { count: 64, dim: 64, groups: 8 };
    kernels.extend(mamba::chunked(heads, 3).into_iter().chain([mamba::recurrent(heads, true)]));
    kernels.extend([
        selectors[0].kernel(8),
        selectors[1].kernel(8),
        head_linear::kernel(q4, Shape::matrix(256, 512), 32),
        head_linear::kernel(Format::Q8_0, Shape::matrix(512, 192), 8),
        mamba::short_convolution(3, 8),
        norm::kernel(512, NormKind::Gated).0,
        experts::sort_by_expert(64),
        experts::combine(8),
        experts::permute(),
    ]);
    kernels.extend([
        transfer::kernel(),
        norm::kernel(67, NormKind::Rms).0,
        norm::kernel(5376, NormKind::Post).0,
        norm::kernel(384, NormKind::Layer).0,
        rows::move_rows(Move::Gather, Rows::Tokens, 67),
        rows::move_rows(Move::Scatter { patches: 0, adds: false }, Rows::Text, 64),
        rows::move_rows(Move::Pool, Rows::Tokens, 64),
        rows::elementwise(false, 64),
        rows::permute(),
        sampling::process_logits(),
        sampling::top_log_probs(),
        sampling::log_prob(),
    ]);
    kernels.insert(epilogue::kernel(Epilogue::Softcap(1.0), 1, [1, 1]));
    kernels.extend(
        [
            Activation::Gelu,
            Activation::ErfGelu,
            Activation::ClampedSwiglu,
            Activation::ReluSquared,
            Activation::Sigmoid,
        ]
        .map(|it| epilogue::with_activation(epilogue::kernel(Epilogue::Gate, 1, [1, 64]), it)),
    );
    kernels.extend(sampling::sample(128_256));
    kernels.extend(image_variants(hardware));
    kernels
}

fn attention_variants(hardware: Hardware) -> Vec<Kernel> {
    let plain = |query, key_value, dim| Options {
        heads: Heads { query, key_value, dim },
        element: Element::F16,
        mask: Mask::Causal,
        rope_pairs: dim / 2,
        rope_axes: false,
        query_norm: dim > 128,
        key_norm: dim > 128,
        norm_after_rope: false,
        value_norm: false,
        softcap: None,
        sinks: false,
        output_gate: false,
        writes_cache: true,
        query_growth: None,
        latent: None,
    };
    let all = [
        plain(32, 8, 128),
        Options {
            rope_pairs: 16,
            norm_after_rope: true,
            softcap: Some(50.0),
            sinks: true,
            query_growth: Some(QueryGrowth { rate: 0.1, period: 8192 }),
            ..plain(9, 3, 64)
        },
        Options { writes_cache: false, ..plain(20, 1, 80) },
        Options { rope_pairs: 32, output_gate: true, ..plain(24, 4, 256) },
        Options { value_norm: true, ..plain(32, 4, 512) },
    ];
    let kernels = |options: Options, rows: usize| {
        let (splits, late_loads) = (128 / options.heads.key_value, !options.writes_cache);
        [
            attention_kernels::prefill(hardware, options, rows > 1).0,
            Decode { rows, splits, blocks: 64 * rows * rows, late_loads, input_splits: rows }
                .kernel(hardware, options)
                .0,
            attention_kernels::kv_cache_write(options),
        ]
    };
    let int8 = |options| Options { element: Element::I8, ..options };
    let exact =
        all.map(|options| attention_kernels::exact(Options { element: Element::F32, ..options }));
    let by_row = Options { mask: Mask::ByRow, rope_axes: true, ..plain(24, 24, 128) };
    let others =
        [(by_row, 1), (all[0], 4), (int8(all[0]), 1), (int8(all[2]), 8), (int8(all[4]), 2)];
    let options = Options { latent: Some(512), value_norm: true, ..plain(20, 1, 64) };
    let [decode, prefill] = [(Some(1), 128), (None, 1)]
        .map(|(decode_rows, splits)| LatentLaunch { decode_rows, splits });
    let latent = [
        decode.attention(hardware, options).0,
        decode.merge(options),
        prefill.attention(hardware, options).0,
    ];
    let fast = all.map(|options| (options, 1)).into_iter().chain(others);
    fast.flat_map(|(options, rows)| kernels(options, rows)).chain(exact).chain(latent).collect()
}

fn image_variants(hardware: Hardware) -> Vec<Kernel> {
    let (half, float) = (Element::F16, Element::F32);
    let plain = Elements { input: half, residual: None, output: half, normed: false, silu: false };
    let fused = Elements { residual: Some(half), normed: true, silu: true, ..plain };
    let down = ConvWindow {
        stride: 2,
        padding: [0, 1],
        padding_mode: PaddingMode::Reflect,
        ..ConvWindow::same(3)
    };
    let variant = |window, [from, to]: [usize; 2], elements| {
        let grid = |channels| ImageShape { height: 64, width: 64, channels };
        Variant { window, from: grid(from), to: grid(to), elements, with_moments: to > 3 }
    };
    let convolutions = [
        variant(ConvWindow::same(3), [128, 128], fused),
        variant(ConvWindow::same(3), [128, 3], Elements { output: float, residual: None, ..fused }),
        variant(ConvWindow::same(1), [256, 128], plain),
        variant(ConvWindow::UPSAMPLING, [256, 256], plain),
        variant(down, [128, 128], plain),
    ];
    let exact = variant(down, [8, 8], Elements { input: float, output: float, ..plain }).exact();
    let others = [images::map(fused, true), images::moments(half), images::statistics()];
    let attention = [images::pack(half, half), images::pack(float, float), images::softmax()];
    let fast = convolutions.map(|variant| variant.fast(hardware).0);
    fast.into_iter().chain([exact]).chain(others).chain(attention).collect()
}

const AMPERE: (u32, usize, usize) = (80, 108, 163 << 10);
const HOPPER: (u32, usize, usize) = (90, 132, 227 << 10);

fn cards() -> [Hardware; 2] {
    [AMPERE, HOPPER].map(|(architecture, count, shared)| Hardware::new(architecture, count, shared))
}

#[test]
fn the_variants_reach_every_kernel_file() {
    let reached: HashSet<_> =
        cards().into_iter().flat_map(variants).map(|kernel| kernel.name).collect();
    for stem in SOURCES.iter().filter_map(|(name, _)| name.strip_suffix(".cu")) {
        assert!(reached.contains(stem), "{stem}");
    }
}

/// With `QUANTMILL_CUBINS` set to a folder, the machine code is kept there for `cuobjdump`.
/// `QUANTMILL_KERNELS=sm_90a&matvec` compiles only variants whose target and source have those words.
#[test]
fn every_variant_compiles_for_ampere_and_hopper() {
    let Some(root) = std::env::var_os("QUANTMILL_NVRTC") else {
        std::io::stderr()
            .write_all(b"SKIPPED: compiling CUDA kernels needs QUANTMILL_NVRTC\n")
            .unwrap();
        return;
    };
    let roots = [root.into()];
    let nvrtc = Nvrtc::find(&roots, 13, Hardware::OLDEST).unwrap();
    let refusal = Nvrtc::find(&roots, 13, 990).err().unwrap();
    assert!(refusal.contains("this card (sm_990)"), "{refusal}");
    let keep = std::env::var_os("QUANTMILL_CUBINS").map(PathBuf::from);
    let only = std::env::var("QUANTMILL_KERNELS").unwrap_or_default();
    for hardware in cards() {
        let target = hardware.target();
        variants(hardware).into_iter().collect::<Vec<_>>().par_iter().enumerate().for_each(
            |(index, kernel)| {
                let source = kernel.source(hardware);
                if !only.split('&').all(|only| format!("{target}{source}").contains(only)) {
                    return;
                }
                let cubin = nvrtc
                    .compile(&source, SOURCES, &target)
                    .unwrap_or_else(|log| panic!("{source}\n{log}"));
                if let Some(stem) =
                    keep.as_ref().map(|keep| keep.join(format!("{target}-{}-{index}", kernel.name)))
                {
                    std::fs::write(stem.with_extension("cubin"), cubin).unwrap();
                    std::fs::write(stem.with_extension("cu"), source).unwrap();
                }
            },
        );
    }
}
