//! Promises about whole steps, on a decoder layer with every op in it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use quantmill_graph::{
    Activation, AttentionLayer, Batch, Builder, CacheType, DeltaHeads, DeltaNet, DeltaNetLayer,
    Device, Executable, Heads, KvCache, Limits, LogitBias, Lora, NO_ADAPTER, Norm, OutputRow,
    PAGE_TOKENS, Precision, Projection, Result, Rope, Routing, Sampling, Scoring, Weight,
};
use quantmill_quant::{Format, Packed, Shape};

use crate::{cpu, paths};

const TOKENS: usize = 300;
const PAGES: usize = TOKENS.div_ceil(PAGE_TOKENS);

/// Two adapters for this weight.
fn adapters(device: &dyn Device, weight: &Weight) -> Result<Lora> {
    let (shape, rank) = (weight.shape(), 16);
    let factor = |width: usize| {
        let values = (0..2 * shape.stack * rank * width).map(|at| (at as f32).sin() / 32.0);
        device.upload(&Vec::from_iter(values))
    };
    Ok(Lora { down: factor(shape.columns)?, up: factor(shape.rows)?, rank })
}

/// A decoder layer whose outputs are logits, tokens, and the ids and values of the top
/// log-probabilities.
fn layer(device: &dyn Device, precision: Precision) -> Result<Box<dyn Executable>> {
    let (width, vocabulary, heads) = (256, 100, Heads { query: 8, key_value: 2, dim: 32 });
    let stack = |format, stack, rows, columns| {
        device.load(&Packed::random(format, Shape { stack, rows, columns }, rows as u64)?)
    };
    let matrix = |format, rows| stack(format, 1, rows, width);
    let project = |format, rows| -> Result<_> {
        let weight = matrix(format, rows)?;
        Ok(Projection { lora: Some(adapters(device, &weight)?), ..Projection::of(weight) })
    };
    let norm = Norm { weight: device.upload(&[1.5; 256])?, epsilon: 1e-5 };
    let pages = || {
        device.alloc(KvCache::spec(heads, PAGES, KvCache::element_for(CacheType::F16, precision)))
    };
    let rope = Rope { frequencies: device.upload(&[0.1; 16])?, magnitude: 1.0, axes: None };
    let attention = AttentionLayer {
        window: Some(150),
        scale: 0.2,
        value_norm: Some(1e-6),
        sinks: Some(device.upload(&[0.5; 8])?),
        ..AttentionLayer::new(heads, rope, KvCache { keys: pages()?, values: pages()? })
    };
    let heads = DeltaHeads { key: 1, value: 2, tiled: false };
    let delta_net = DeltaNetLayer {
        heads,
        convolution: device.upload(&vec![0.3; heads.channels() * DeltaNet::TAPS])?,
        decay_rate: device.upload(&[-0.1, -1.0])?,
        decay_bias: device.upload(&[0.0; 2])?,
        norm: Norm { weight: device.upload(&[1.5; DeltaNet::DIM])?, epsilon: 1e-5 },
        state: device.alloc(heads.state_spec(1))?,
    };
    let routing = Routing {
        scoring: Scoring::Softmax,
        top_k: 2,
        renormalise: true,
        selection_bias: None,
        scale: 1.0,
        expert_scales: None,
        groups: None,
    };

    let mut builder = Builder::new(precision);
    let hidden = builder.embed(&matrix(Format::Q6_K, vocabulary)?, 1.0)?;
    let normed = builder.norm(hidden, &norm)?;
    let queries = builder.linear(normed, &project(Format::Q4_K, width)?)?;
    let keys = builder.linear(normed, &project(Format::Q8_2F, 64)?)?;
    let values = builder.linear(normed, &project(Format::BF16, 64)?)?;
    let attended = builder.attention([queries, keys, values], &attention)?;
    let branch = builder.linear(attended, &project(Format::Q6_K, width)?)?;
    let hidden = builder.add(hidden, branch, 1.0)?;
    let normed = builder.norm(hidden, &norm)?;
    let selection = builder.route(normed, &Projection::of(matrix(Format::F32, 5)?), &routing)?;
    let (up, down) = (stack(Format::Q5_0, 5, 64, width)?, stack(Format::Q8_0, 5, width, 64)?);
    let with_lora = |weight: Weight| -> Result<_> {
        Ok(Projection { lora: Some(adapters(device, &weight)?), weight, bias: None })
    };
    let stacks = [Projection::of(up.clone()), with_lora(up)?, with_lora(down)?];
    let branch = builder.experts(normed, selection, stacks, Activation::Silu)?;
    let hidden = builder.add(hidden, branch, 1.0)?;
    let [qkv, gate, beta, alpha] = [heads.channels(), width, heads.value, heads.value]
        .map(|rows| builder.linear(hidden, &project(Format::MXFP4, rows)?));
    let branch = builder.delta_net([qkv?, gate?, beta?, alpha?], &delta_net)?;
    let hidden = builder.post_norm(hidden, branch, &norm, None)?;
    let selected = builder.select_outputs(hidden)?;
    let selected = builder.shared_attention(selected, &attention)?;
    let logits = builder.linear(selected, &project(Format::F16, vocabulary)?)?;
    let processed = builder.process_logits(logits)?;
    let tokens = builder.sample(processed)?;
    let (ids, log_probs) = builder.top_log_probs(logits, tokens)?;
    [logits, tokens, ids, log_probs]
        .into_iter()
        .try_for_each(|value| builder.output(value).map(drop))?;
    let limits =
        Limits { tokens: TOKENS, sequences: 1, outputs: TOKENS, images: 0, context: TOKENS };
    device.compile(&builder.finish(), limits)
}

/// One sequence in steps of `chunk` tokens, with a result for each. Its adapter changes often.
fn batches(chunk: usize) -> impl Iterator<Item = Batch> {
    (0..TOKENS).step_by(chunk).map(move |start| {
        let positions = start as u32..TOKENS.min(start + chunk) as u32;
        let tokens: Vec<_> = positions.clone().map(|position| position * 37 % 100).collect();
        let mut batch = Batch::default();
        batch.push(tokens, start, [&[][..], &Vec::from_iter(0..PAGES as u32)]);
        for (row, seed) in positions.enumerate() {
            batch.adapters.push([0, NO_ADAPTER, 1][seed as usize / 11 % 3]);
            let edits = batch.push_edits([LogitBias::adding(seed % 100, 2.0)], Some(&[!seed; 4]));
            let sampling = Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.0, seed };
            batch.outputs.push(OutputRow {
                pooled: 0,
                row,
                sampling,
                edits,
                top_log_probs: true,
                target: 0,
            });
        }
        batch
    })
}

fn results(device: &dyn Device, precision: Precision, chunk: usize) -> [Vec<u32>; 4] {
    let (mut executable, mut results) = (layer(device, precision).unwrap(), [const { vec![] }; 4]);
    for batch in batches(chunk) {
        executable.run(&batch, &[]).unwrap();
        assert!(executable.floats(0).iter().all(|logit| logit.is_normal()));
        (0..4).for_each(|output| results[output].extend(executable.output(output)));
    }
    results
}

#[test]
fn a_row_gets_the_same_bits_whatever_the_threads_and_the_chunks() {
    for precision in [Precision::Fast, Precision::Exact] {
        let whole =
            |device: &std::sync::Arc<dyn Device>| results(device.as_ref(), precision, TOKENS);
        let expected: Vec<_> = paths(1).iter().map(whole).collect();
        for (threads, chunk) in [(4, TOKENS), (1, 1), (3, 1), (2, 7), (5, 45)] {
            for (device, expected) in paths(threads).iter().zip(&expected) {
                let (found, path) =
                    (results(device.as_ref(), precision, chunk), &device.caps().path);
                assert!(found == *expected, "{precision:?}, {path}, {threads} threads, by {chunk}");
            }
        }
    }
}

#[test]
fn programs_on_one_device_can_run_from_several_threads() {
    let cpu = cpu(3);
    let expected = results(&cpu, Precision::Fast, 20);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(results(&cpu, Precision::Fast, 20) == expected));
        }
    });
}

#[test]
fn a_profile_names_and_times_each_fused_op() {
    let mut executable = layer(&cpu(2), Precision::Fast).unwrap();
    let times = executable.profile(&batches(10).next().unwrap(), &[]).unwrap();
    let kinds: Vec<_> = times.iter().filter_map(|time| time.name.split(' ').next()).collect();
    let expected = "embed linear attention linear+add route experts linear delta-net post-norm \
                    gather attention linear process_logits sample top_log_probs";
    assert_eq!(kinds.join(" "), expected);
    assert!(times.iter().all(|time| time.bytes > 0) && times[3].seconds > 0.0);
    assert_eq!(times[3].flops, 2 * 10 * 256 * 256);
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code, reason = "an allocator cannot be written without it")]
// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_step_allocates_nothing() {
    // With one thread, all work happens where it is counted.
    for (threads, precision) in [(1, Precision::Fast), (1, Precision::Exact), (3, Precision::Fast)]
    {
        let mut executable = layer(&cpu(threads), precision).unwrap();
        for batch in batches(TOKENS).chain(batches(1)) {
            let before = ALLOCATIONS.get();
            executable.run(&batch, &[]).unwrap();
            assert_eq!(ALLOCATIONS.get(), before);
        }
    }
}
