//! A row's result must not depend on the size of its step: exactly within a phase, and nearly
//! without one.

use std::sync::Arc;

use quantmill_graph::conformance::{self, Case, Coverage};
use quantmill_graph::{
    Activation, AttentionLayer, Batch, Builder, Device, Element, Heads, KvCache, Limits,
    PAGE_TOKENS, Phase, Precision, Projection, Result,
};
use quantmill_quant::{Format, Packed, Shape};

use super::programs::{attention_layer, floats, norm};
use super::{open, shared, skip};
use crate::Options;
use crate::shader::Constant;

/// What a software adapter runs: one case for each kernel whose launch follows the row count.
const SAMPLES: &[&str] = &[
    "attention/drafts/long-window/fast",
    "delta-net/chunks/fast",
    "experts/mixed-formats/fast",
    "latent-attention/drafts/fast",
    "linear/sizes/Q6_K/34x14336/fast",
    "low-rank/fused/three-formats/fast",
    "linear/gelu/fused/fast",
    "mamba/chunks/fast",
    "rows/post-norm/5376-in-runs-of-5376/fast",
];

#[test]
fn a_deterministic_device_gives_a_row_the_same_bits_in_any_step() -> Result<()> {
    let Some(device) = open(&Options { deterministic: true, ..Options::default() }) else {
        return Ok(());
    };
    let cases = conformance::cases();
    assert!(SAMPLES.iter().all(|sample| cases.iter().any(|case| case.name == *sample)));
    assert!(device.caps().batch_invariant);
    let software = device.software;
    if software {
        skip("most cases of batch invariance, on a software adapter");
    }
    let coverage = |case: &Case| match software {
        true if SAMPLES.contains(&&*case.name) => Coverage::OwnPath,
        true => Coverage::NoPath,
        false => Coverage::EveryPath,
    };
    assert_eq!(conformance::failures_within(Arc::new(device), "", coverage)?, [""; 0]);
    Ok(())
}

/// The conformance cases are too small for the tall blocks of prefill attention.
#[test]
fn tall_blocks_of_attention_give_the_same_bits_as_short_ones() -> Result<()> {
    const ROWS: usize = 1000;
    let Some(device) = shared().filter(|device| device.path.matrices.is_some()) else {
        skip("tall blocks of attention, without cooperative matrices");
        return Ok(());
    };
    let heads = Heads { query: 16, key_value: 16, dim: 32 };
    let (width, pages) =
        (heads.query * heads.dim, Vec::from_iter(0..ROWS.div_ceil(PAGE_TOKENS) as u32));
    let half = || device.alloc(KvCache::spec(heads, pages.len(), Element::F16));
    let cache = KvCache { keys: half()?, values: half()? };
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(width)?;
    let layer = AttentionLayer { cache, ..attention_layer(&device, heads)? };
    let output = builder.attention([input; 3], &layer)?;
    builder.output(output)?;
    let limits = Limits { sequences: 1, context: 1024, ..Limits::rows(1024) };
    let (mut executable, input) =
        (device.compile(&builder.finish(), limits)?, floats(ROWS * width));

    let mut in_steps_of = |rows: usize| -> Result<Vec<f32>> {
        let mut all = vec![];
        for (input, position) in input.chunks(rows * width).zip((0..).step_by(rows)) {
            let mut batch = Batch { phase: Some(Phase::Prefill), ..Batch::default() };
            batch.push(vec![0; rows], position, [&pages[..]]);
            executable.run(&batch, &[input])?;
            all.extend_from_slice(executable.floats(0));
        }
        Ok(all)
    };
    assert!(in_steps_of(ROWS)? == in_steps_of(ROWS / 4)?);
    let shaders = device.pipelines.shaders();
    assert!(shaders.iter().any(|it| it.constants.get("QUERY_ROUNDS") == Some(&Constant::Count(2))));
    Ok(())
}

/// The thin tiles that save a wave need a count of multiprocessors, which most adapters do not give.
#[test]
fn thin_tiles_give_the_same_bits_as_large_ones() -> Result<()> {
    let Some((mut device, side)) =
        shared().and_then(|it| it.path.matrices.map(|own| (it, own.side)))
    else {
        skip("thin tiles, without cooperative matrices");
        return Ok(());
    };
    let (tokens, shape) = (8 * side, Shape::matrix(400 * side + 4, 64));
    let projection = |seed| -> Result<Projection> {
        Ok(Projection::of(device.load(&Packed::random(Format::Q4_1, shape, seed)?)?))
    };
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(shape.columns)?;
    let gate = builder.linear(input, &projection(1)?)?;
    let up = builder.linear(input, &projection(2)?)?;
    let gated = builder.gate(gate, up, Activation::Silu)?;
    builder.output(gated)?;
    let program = builder.finish().fused();

    let mut with = |multiprocessors| -> Result<Vec<f32>> {
        device.multiprocessors = multiprocessors;
        let mut executable = device.compile(&program, Limits::rows(tokens))?;
        executable.run(&Batch::of_rows(tokens), &[&floats(tokens * shape.columns)])?;
        Ok(executable.floats(0).into())
    };
    assert!(with(Some(1000))? == with(None)?);
    let (shaders, thin) = (device.pipelines.shaders(), Constant::Count(6 * side));
    assert!(shaders.iter().any(|it| it.constants.get("TILE_ROWS") == Some(&thin)));
    Ok(())
}

/// One token's input is rounded by the GEMM itself, and that of several by the kernel before it.
#[test]
fn an_input_has_the_same_bits_whichever_kernel_rounds_it() -> Result<()> {
    const ROWS: usize = 11;
    let Some(device) = open(&Options::default()).filter(|device| device.has_packed_dots) else {
        skip("staged inputs, without packed dot products");
        return Ok(());
    };
    let (heads, width, hidden) = (Heads { query: 2, key_value: 2, dim: 48 }, 96, 352);
    let projection = |rows, columns, seed| -> Result<Projection> {
        let weight = Packed::random(Format::Q4_1, Shape::matrix(rows, columns), seed)?;
        Ok(Projection::of(device.load(&weight)?))
    };
    let half = || device.alloc(KvCache::spec(heads, ROWS, Element::F16));
    let cache = KvCache { keys: half()?, values: half()? };
    let layer = AttentionLayer { cache, ..attention_layer(&device, heads)? };
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(width)?;
    let attended = builder.attention([input; 3], &layer)?;
    let branch = builder.linear(attended, &projection(width, width, 1)?)?;
    let sum = builder.add(input, branch, 1.0)?;
    let normed = builder.norm(sum, &norm(&device, width)?)?;
    let gate = builder.linear(normed, &projection(hidden, width, 2)?)?;
    let up = builder.linear(normed, &projection(hidden, width, 3)?)?;
    let gated = builder.gate(gate, up, Activation::Silu)?;
    let output = builder.linear(gated, &projection(width, hidden, 4)?)?;
    builder.output(output)?;
    let limits = Limits { sequences: ROWS, context: PAGE_TOKENS, ..Limits::rows(ROWS) };
    let (mut executable, input) =
        (device.compile(&builder.finish().fused(), limits)?, floats(ROWS * width));

    let mut in_steps_of = |rows: usize| -> Result<Vec<f32>> {
        let mut all = vec![];
        for input in input.chunks(rows * width) {
            let mut batch = Batch { phase: Some(Phase::Decode), ..Batch::default() };
            (0..rows as u32).for_each(|page| _ = batch.push(vec![0], 0, [&[page][..]]));
            executable.poison()?;
            executable.run(&batch, &[input])?;
            all.extend_from_slice(executable.floats(0));
        }
        Ok(all)
    };
    assert!(in_steps_of(ROWS)? == in_steps_of(1)?);
    let shaders = device.pipelines.shaders();
    let staging = shaders.iter().filter(|it| it.constants.get("NEXT_CHUNKS").is_some());
    let mut files = Vec::from_iter(staging.map(|it| it.file));
    files.sort_unstable();
    assert_eq!(files, ["attention_decode", "matvec_staged", "matvec_staged"]);
    Ok(())
}

/// Rounding activations to int8 in small steps would make them differ by 4e-3.
#[test]
fn without_a_phase_small_and_large_steps_differ_only_by_the_rounding_of_f16() -> Result<()> {
    const COLUMNS: usize = 1024;
    let Some(mut device) = shared() else { return Ok(()) };
    let weight = device.load(&Packed::random(Format::Q8_0, Shape::matrix(64, COLUMNS), 1)?)?;
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(COLUMNS)?;
    let product = builder.linear(input, &Projection::of(weight))?;
    builder.output(product)?;
    let program = builder.finish();
    for has_packed_dots in [true, false] {
        device.has_packed_dots = has_packed_dots;
        let mut executable = device.compile(&program, Limits::rows(16))?;
        let mut first_row = |rows: usize| -> Result<Vec<f32>> {
            executable.run(&Batch::of_rows(rows), &[&floats(COLUMNS).repeat(rows)])?;
            Ok(executable.floats(0)[..64].into())
        };
        let large = first_row(16)?;
        for rows in [1, 8] {
            let off: f32 = first_row(rows)?.iter().zip(&large).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (off / large.iter().map(|x| x * x).sum::<f32>()).sqrt();
            assert!(error < 6e-4, "{error:.1e} in a step of {rows}");
        }
    }
    Ok(())
}
