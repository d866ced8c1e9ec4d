//! Every limit of an adapter is either worked around or reported.

use quantmill_graph::{
    Activation, AttentionLayer, Batch, Builder, DeltaHeads, DeltaNet, Device, Element, Error,
    Heads, KvCache, Limits, Lora, Norm, Oracle, Precision, Projection, Result, Routing, Scoring,
    StateSlots, TensorSpec, Value, Weight,
};
use quantmill_quant::{Format, Packed, Shape};

use super::programs::{attention_layer, delta_net_layer, floats};
use super::{open, shared};
use crate::Options;

fn weight(device: &dyn Device, format: Format, shape: Shape, seed: u64) -> Result<Weight> {
    device.load(&Packed::random(format, shape, seed)?)
}

fn linear(builder: &mut Builder, input: Value, weight: &Weight) -> Result<Value> {
    builder.linear(input, &Projection::of(weight.clone()))
}

/// The one output of a program, for one batch.
fn run(
    device: &dyn Device,
    mut builder: Builder,
    output: Value,
    batch: &Batch,
    inputs: &[&[f32]],
) -> Result<Vec<f32>> {
    builder.output(output)?;
    let tokens = batch.tokens.len();
    let limits =
        Limits { sequences: 1, context: tokens, images: batch.images, ..Limits::rows(tokens) };
    let mut executable = device.compile(&builder.finish(), limits)?;
    executable.poison()?;
    executable.run(batch, inputs)?;
    Ok(executable.floats(0).into())
}

fn assert_agrees(
    device: &dyn Device,
    tolerance: f32,
    case: impl Fn(&dyn Device) -> Result<Vec<f32>>,
) {
    let (found, expected) = (case(device).unwrap(), case(&Oracle::default()).unwrap());
    assert_eq!(found.len(), expected.len());
    let off: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (off / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
    assert!(error <= tolerance, "error {error:.1e} > {tolerance:.0e}");
}

#[test]
fn a_tied_head_of_188_mb_runs_under_a_binding_of_128_mib() {
    let options = Options { max_binding_bytes: Some(128 << 20), ..Options::default() };
    let Some(device) = open(&options) else { return };
    let packed = Packed::random(Format::F32, Shape::matrix(49_152, 960), 1).unwrap();
    assert_agrees(&device, 1e-4, |device| {
        let (table, mut builder) = (device.load(&packed)?, Builder::new(Precision::Exact));
        let rows = builder.embed(&table, 1.0)?;
        let logits = linear(&mut builder, rows, &table)?;
        run(device, builder, logits, &Batch { tokens: vec![49_151, 0], ..Batch::default() }, &[])
    });
}

#[test]
fn large_buffers_reserve_little_more_than_their_size() {
    let Some(device) = open(&Options::default()) else { return };
    let spec = |mib: usize| TensorSpec { element: Element::F32, len: mib << 18 };
    let _held = [100, 100, 100, 70, 70, 33, 9].map(|mib| device.alloc(spec(mib)).unwrap());
    let Some(report) = device.gpu.device.generate_allocator_report() else {
        return super::skip("this graphics API does not report its allocations");
    };
    let (reserved, used) = (report.total_reserved_bytes, report.total_allocated_bytes);
    assert!(used >= 482 << 20 && reserved < used + used / 16, "{reserved} bytes for {used}");
}

#[test]
fn the_last_row_of_a_table_of_over_two_billion_weights_is_read() {
    let Some(device) = open(&Options::default()) else { return };
    let shape = Shape::matrix((1 << 19) + 1, 4096);
    let last = Packed::random(Format::Q2_0, Shape::matrix(1, shape.columns), 1).unwrap();
    let mut bytes = vec![0; shape.rows * last.bytes().len()];
    bytes[(shape.rows - 1) * last.bytes().len()..].copy_from_slice(last.bytes());
    let table = device.load(&Packed::new("table", Format::Q2_0, shape, bytes).unwrap()).unwrap();
    let mut builder = Builder::new(Precision::Fast);
    let rows = builder.embed(&table, 1.0).unwrap();
    let batch = Batch { tokens: vec![shape.rows as u32 - 1], ..Batch::default() };
    assert_eq!(run(&device, builder, rows, &batch, &[]).unwrap(), last.decode());
}

#[test]
fn gates_experts_and_their_adapters_run_in_shards() {
    let options = Options { max_binding_bytes: Some(96 << 10), ..Options::default() };
    let Some(device) = open(&options) else { return };
    for tokens in [1, 12] {
        assert_agrees(&device, 3e-2, |device| {
            let stack = |format, seed| {
                weight(device, format, Shape { stack: 2, rows: 512, columns: 512 }, seed)
            };
            let [gate, up, down] =
                [stack(Format::Q8_2F, 1)?, stack(Format::Q8_2F, 2)?, stack(Format::Q6_K, 3)?];
            let router = weight(device, Format::F32, Shape::matrix(2, 512), 4)?;
            let routing = Routing {
                scoring: Scoring::Softmax,
                top_k: 2,
                renormalise: true,
                selection_bias: None,
                expert_scales: None,
                groups: None,
                scale: 1.0,
            };
            let factor = Vec::from_iter(floats(2 * 8 * 512).iter().map(|value| value / 16.0));
            let lora = Lora { down: device.upload(&factor)?, up: device.upload(&factor)?, rank: 8 };
            let mut builder = Builder::new(Precision::Fast);
            let input = builder.input(512)?;
            let selection = builder.route(input, &Projection::of(router), &routing)?;
            let adapted = |weight| Projection { weight, bias: None, lora: Some(lora.clone()) };
            let stacks = [Projection::of(gate), adapted(up), adapted(down)];
            let branch = builder.experts(input, selection, stacks, Activation::Silu)?;
            let output = builder.add(input, branch, 30.0)?;
            let batch = Batch { adapters: vec![0; tokens], ..Batch::of_rows(tokens) };
            run(device, builder, output, &batch, &[&floats(tokens * 512)])
        });
    }
}

#[test]
fn a_router_may_have_one_expert() {
    let Some(device) = shared() else { return };
    for tokens in [1, 12] {
        assert_agrees(&device, 5e-3, |device| {
            // Rows this long make the router's matmul take split-K.
            let (width, mut builder) = (1024, Builder::new(Precision::Fast));
            let router = Projection::of(weight(device, Format::F16, Shape::matrix(1, width), 1)?);
            let routing = Routing {
                scoring: Scoring::Sigmoid,
                top_k: 1,
                renormalise: false,
                selection_bias: None,
                expert_scales: None,
                groups: None,
                scale: 2.5,
            };
            let input = builder.input(width)?;
            let selection = builder.route(input, &router, &routing)?;
            builder.output(selection.weights)?;
            builder.output(selection.experts)?;
            let mut executable = device.compile(&builder.finish(), Limits::rows(tokens))?;
            executable.poison()?;
            executable.run(&Batch::of_rows(tokens), &[&floats(tokens * width)])?;
            assert_eq!(executable.output(1), vec![0; tokens]);
            Ok(executable.floats(0).into())
        });
    }
}

#[test]
fn the_hidden_rows_of_an_mlp_may_be_larger_than_a_binding() {
    // A binding holds 256 hidden rows.
    let options = Options { max_binding_bytes: Some(256 << 10), ..Options::default() };
    let Some(device) = open(&options) else { return };
    let (width, hidden, tokens) = (32, 256, 601);
    let mlp = |device: &dyn Device, selects: bool| {
        let mut builder = Builder::new(Precision::Fast);
        let input = builder.input(width)?;
        let (down, up) = (floats(2 * 8 * width), floats(2 * 8 * hidden));
        let lora = Some(Lora { down: device.upload(&down)?, up: device.upload(&up)?, rank: 8 });
        let up = weight(device, Format::F16, Shape::matrix(hidden, width), 1)?;
        let wide = builder.linear(input, &Projection { lora, ..Projection::of(up) })?;
        let wide = builder.softcap(wide, 30.0)?;
        if selects {
            builder.select_outputs(wide)?;
        }
        let down = weight(device, Format::F16, Shape::matrix(width, hidden), 2)?;
        let branch = linear(&mut builder, wide, &down)?;
        let output = builder.add_scaled(input, branch, &device.upload(&floats(width))?)?;
        let adapters = (0..tokens as u32).map(|row| row / 7 % 2).collect();
        let batch = Batch { adapters, ..Batch::of_rows(tokens) };
        run(device, builder, output, &batch, &[&floats(tokens * width)])
    };
    assert_agrees(&device, 5e-3, |device| mlp(device, false));
    assert!(matches!(mlp(&device, true), Err(Error::TooLarge { .. })));
}

#[test]
fn a_recurrent_state_may_be_larger_than_a_binding() {
    // A binding holds three heads, so slot 1 lies in two of them.
    let options = Options { max_binding_bytes: Some(256 << 10), ..Options::default() };
    let Some(device) = open(&options) else { return };
    let heads = DeltaHeads { key: 1, value: 2, tiled: false };
    assert_agrees(&device, 1e-4, |device| {
        let widths = [heads.channels(), heads.value * DeltaNet::DIM, heads.value, heads.value];
        let mut builder = Builder::new(Precision::Exact);
        let [qkv, gate, beta, alpha] = widths.map(|width| builder.input(width));
        let layer = delta_net_layer(device, heads, 4)?;
        let output = builder.delta_net([qkv?, gate?, beta?, alpha?], &layer)?;
        builder.output(output)?;
        let limits = Limits { sequences: 1, context: 32, ..Limits::rows(5) };
        let (mut executable, mut results) = (device.compile(&builder.finish(), limits)?, vec![]);
        for (position, rows, read, write) in
            [(0, 5, 0, 3), (5, 1, 3, 1), (6, 2, 1, 0), (8, 1, 0, 2), (5, 1, 3, 3)]
        {
            let mut batch = Batch::default();
            batch.push(vec![0; rows], position, [&[][..]]);
            batch.set_slots(StateSlots { read, write });
            let inputs = widths.map(|width| floats(rows * width));
            executable.run(&batch, &inputs.each_ref().map(Vec::as_slice))?;
            results.extend(executable.floats(0));
        }
        Ok(results)
    });

    let (state, written) =
        (device.alloc(heads.state_spec(4)).unwrap(), floats(7 * DeltaNet::HEAD_STATE_LEN));
    let mut read = vec![0.0_f32; written.len() - 1];
    device.write(&state, 8, bytemuck::cast_slice(&written)).unwrap();
    device.read(&state, 12, bytemuck::cast_slice_mut(&mut read)).unwrap();
    assert_eq!(read, written[1..]);
    assert!(matches!(device.alloc(heads.state_spec(1000)), Err(Error::TooLarge { .. })));
}

#[test]
fn a_kv_cache_may_be_larger_than_a_binding() {
    // A binding holds 30 heads' parts of a page, so page 7 lies in two of them.
    let options = Options { max_binding_bytes: Some(128 << 10), ..Options::default() };
    let Some(device) = open(&options) else { return };
    let (heads, width) = (Heads { query: 4, key_value: 4, dim: 64 }, 256);
    let spec = KvCache::spec(heads, 20, Element::F16);
    assert!(
        (2 * device.caps().max_tensor_bytes..device.caps().max_cache_bytes).contains(&spec.bytes())
    );
    assert_agrees(&device, 5e-3, |device| {
        let cache = KvCache { keys: device.alloc(spec)?, values: device.alloc(spec)? };
        let layer = AttentionLayer { cache, scale: 0.125, ..attention_layer(device, heads)? };
        let mut builder = Builder::new(Precision::Fast);
        let input = builder.input(width)?;
        let output = builder.attention([input; 3], &layer)?;
        builder.output(output)?;
        let limits = Limits { sequences: 1, context: 96, ..Limits::rows(70) };
        let (mut executable, mut results) = (device.compile(&builder.finish(), limits)?, vec![]);
        let input = floats(74 * width);
        for rows in [0..70, 70..71, 71..74] {
            let mut batch = Batch::default();
            batch.push(vec![0; rows.len()], rows.start, [&[19, 0, 7][..]]);
            executable.run(&batch, &[&input[rows.start * width..rows.end * width]])?;
            results.extend(executable.floats(0));
        }
        Ok(results)
    });
}

#[test]
fn a_launch_may_have_more_than_65_535_workgroups() {
    let Some(device) = shared() else { return };
    assert_agrees(&device, 1e-4, |device| {
        let mut builder = Builder::new(Precision::Exact);
        let input = builder.input(3)?;
        let output =
            builder.norm(input, &Norm { weight: device.upload(&floats(3))?, epsilon: 1e-5 })?;
        run(device, builder, output, &Batch::of_rows(66_000), &[&floats(3 * 66_000)])
    });
}

#[test]
fn long_work_is_cut_into_short_dispatches_with_the_same_result() {
    let Some(mut device) = shared() else { return };
    let table = weight(&device, Format::Q4_0, Shape::matrix(640, 64), 1).unwrap();
    let mut builder = Builder::new(Precision::Exact);
    let input = builder.input(64).unwrap();
    let output = linear(&mut builder, input, &table).unwrap();
    builder.output(output).unwrap();
    let (program, total) = (builder.finish(), 2 * 640 * 64 * 64);

    let [whole, cut] = [total, total / 5].map(|flops| {
        device.submission_flops = flops;
        let mut executable = device.compile(&program, Limits::rows(64)).unwrap();
        let (batch, input) = (Batch::of_rows(64), floats(64 * 64));
        let times = executable.profile(&batch, &[&input]).unwrap();
        assert!(times.iter().all(|time| time.flops <= flops && time.seconds > 0.0), "{times:?}");
        assert_eq!(times.iter().map(|time| time.flops).sum::<usize>(), total);
        executable.poison().unwrap();
        executable.run(&batch, &[&input]).unwrap();
        executable.output(0).to_vec()
    });
    assert_eq!(whole, cut);
}

#[test]
fn attention_survives_scores_that_outgrow_f16() {
    let Some(device) = shared() else { return };
    let (heads, tokens) = (Heads { query: 1, key_value: 1, dim: 16 }, 128);
    assert_agrees(&device, 5e-3, |device| {
        let layer = attention_layer(device, heads)?;
        let mut builder = Builder::new(Precision::Fast);
        let operands = [builder.input(16)?, builder.input(16)?, builder.input(16)?];
        let output = builder.attention(operands, &layer)?;
        let mut batch = Batch::default();
        batch.push(vec![0; tokens], 0, [&[0, 1, 2, 3][..]]);
        // Each position scores a quarter more than the one before.
        let keys: Vec<_> = (0..tokens * 16).map(|at| (at / 16) as f32 / 64.0).collect();
        run(
            device,
            builder,
            output,
            &batch,
            &[&vec![1.0; tokens * 16], &keys, &floats(tokens * 16)],
        )
    });
}

#[test]
fn oversized_and_foreign_memory_is_refused() {
    let (Some(device), Some(other)) = (shared(), open(&Options::default())) else { return };
    let too_large = device.alloc(TensorSpec::floats(device.caps().max_cache_bytes));
    assert!(matches!(too_large, Err(Error::TooLarge { .. })));
    let foreign = other.upload(&[1.0]).unwrap();
    assert!(matches!(device.read(&foreign, 0, &mut [0; 4]), Err(Error::WrongDevice(_))));
}

#[test]
fn an_adapter_tells_how_much_memory_is_free() {
    let Some(device) = shared() else { return };
    let free = device.free_memory().unwrap();
    assert!((64 << 20..1 << 42).contains(&free), "{free}");
}

#[test]
fn a_lost_device_is_an_error() {
    let Some(device) = open(&Options::default()) else { return };
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(4).unwrap();
    let output = builder.add(input, input, 1.0).unwrap();
    builder.output(output).unwrap();
    let mut executable = device.compile(&builder.finish(), Limits::rows(1)).unwrap();
    let mut step = || executable.run(&Batch::of_rows(1), &[&[1.0; 4]]);
    step().unwrap();

    device.gpu.device.destroy();
    for error in [step().unwrap_err(), step().unwrap_err(), device.upload(&[1.0]).unwrap_err()] {
        assert!(matches!(error, Error::Device { .. }), "{error}");
    }
}

#[test]
fn a_damaged_kernel_cache_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { cache_dir: Some(folder.path().into()), ..Options::default() };
    for _ in 0..2 {
        let Some(device) = open(&options) else { return };
        assert_agrees(&device, 0.0, |device| {
            let mut builder = Builder::new(Precision::Fast);
            let input = builder.input(2)?;
            let output = builder.add(input, input, 1.0)?;
            run(device, builder, output, &Batch::of_rows(1), &[&[1.0, 2.0]])
        });
        for file in std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()) {
            assert_ne!(std::fs::read(&file).unwrap(), b"damaged");
            std::fs::write(file, "damaged").unwrap();
        }
    }
}
