//! Building, fusing, planning and validating programs, on the oracle.

use std::sync::Arc;

use quantmill_graph::{
    Activation, AttentionLayer, Batch, Builder, Caps, ConvWindow, DeltaHeads, DeltaNet,
    DeltaNetLayer, Device, Element, Executable, Heads, KvCache, Limits, LogitBias, Lora,
    NO_ADAPTER, NO_PAGE, NO_TOKEN, Norm, Op, Oracle, OutputRow, PREVIOUS_OUTPUT, Precision,
    Program, Projection, Result, Rope, RowSlots, Sampling, StateSlots, Tensor, TensorSpec, Weight,
    conformance, plan,
};
use quantmill_quant::{Format, Packed, Shape};

const WIDTH: usize = 32;
const LIMITS: Limits = Limits { tokens: 40, sequences: 2, outputs: 2, images: 0, context: 100 };

fn projection(rows: usize, columns: usize) -> Projection {
    let packed = Packed::random(Format::Q8_0, Shape::matrix(rows, columns), 1).unwrap();
    Projection::of(Oracle::default().load(&packed).unwrap())
}

/// Two adapters for a square weight.
fn with_lora(rank: usize) -> Projection {
    let [down, up] = [(); 2].map(|()| Oracle::default().upload(&[0.1; 2 * 8 * WIDTH]).unwrap());
    Projection { lora: Some(Lora { down, up, rank }), ..projection(WIDTH, WIDTH) }
}

fn norm(width: usize) -> Norm {
    Norm { weight: Oracle::default().upload(&vec![1.0; width]).unwrap(), epsilon: 1e-5 }
}

fn attention_layer() -> AttentionLayer {
    let (oracle, heads) = (Oracle::default(), Heads { query: 2, key_value: 2, dim: 16 });
    let [keys, values] =
        [(); 2].map(|()| oracle.alloc(KvCache::spec(heads, 4, Element::F16)).unwrap());
    let rope = Rope { frequencies: oracle.upload(&[0.1; 8]).unwrap(), magnitude: 1.0, axes: None };
    AttentionLayer::new(heads, rope, KvCache { keys, values })
}

/// A decoder with a vocabulary of 50.
fn decoder(layers: usize) -> Result<Program> {
    let (mut builder, square) = (Builder::new(Precision::Fast), with_lora(8));
    let mut x = builder.embed(&projection(50, WIDTH).weight, 1.0)?;
    for _ in 0..layers {
        let normed = builder.norm(x, &norm(WIDTH))?;
        let [queries, keys, values] = [(); 3].map(|()| builder.linear(normed, &square));
        let attended = builder.attention([queries?, keys?, values?], &attention_layer())?;
        let branch = builder.linear(attended, &square)?;
        x = builder.add(x, branch, 1.0)?;
        let normed = builder.norm(x, &norm(WIDTH))?;
        let [gate, up] = [(); 2].map(|()| builder.linear(normed, &square));
        let hidden = builder.gate(gate?, up?, Activation::Silu)?;
        let branch = builder.linear(hidden, &square)?;
        x = builder.add(x, branch, 1.0)?;
    }
    let selected = builder.select_outputs(x)?;
    let processed = builder.process_logits(selected)?;
    let token = builder.sample(processed)?;
    builder.output(token)?;
    Ok(builder.finish())
}

#[test]
fn a_layer_fuses_to_five_ops() {
    let ops = |layers| decoder(layers).unwrap().fused().ops().len();
    assert_eq!(ops(2) - ops(1), 5);
}

#[test]
fn a_value_that_the_host_reads_is_not_fused_away() {
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(WIDTH).unwrap();
    let normed = builder.norm(input, &norm(WIDTH)).unwrap();
    let branch = builder.linear(normed, &projection(WIDTH, WIDTH)).unwrap();
    let sum = builder.add(input, branch, 1.0).unwrap();
    for value in [normed, branch, sum] {
        builder.output(value).unwrap();
    }
    let fused = builder.finish().fused();
    assert!(matches!(fused.ops(), [Op::Norm { .. }, Op::Linear(_), Op::Add { .. }]), "{fused:?}");
}

#[test]
fn buffers_are_reused_but_never_while_their_value_is_needed() {
    let program = decoder(6).unwrap().fused();
    let planned = plan(&program, LIMITS, usize::MAX).unwrap();
    assert_eq!(planned.buffer_bytes.len(), 6);
    let mut holder = vec![None; planned.buffer_bytes.len()];
    for op in program.ops() {
        for value in op.writes() {
            let buffer = planned.buffer(value).unwrap();
            assert!(
                planned.buffer_bytes[buffer]
                    >= program[value].bytes(program[value].rows.limit(LIMITS))
            );
            holder[buffer] = Some(value);
        }
        // Checked after the writes, so that an op which overwrites its own operand fails too.
        for value in op.reads() {
            assert_eq!(holder[planned.buffer(value).unwrap()], Some(value));
        }
    }
    let error = plan(&program, LIMITS, 5000).unwrap_err().to_string();
    assert_eq!(error, "the size in bytes of 40 rows of 32 is 5120, above the limit of 5000");
}

#[test]
fn small_outputs_do_not_tie_up_large_buffers() {
    let mut builder = Builder::new(Precision::Fast);
    let mut hidden = builder.input(WIDTH).unwrap();
    for _ in 0..10 {
        hidden = builder.linear(hidden, &projection(WIDTH, WIDTH)).unwrap();
        let small = builder.linear(hidden, &projection(1, WIDTH)).unwrap();
        builder.output(small).unwrap();
    }
    let planned = plan(&builder.finish(), LIMITS, usize::MAX).unwrap();
    assert_eq!(planned.total_bytes(), LIMITS.tokens * 4 * (2 * WIDTH + 10));
}

#[test]
fn operands_that_do_not_fit_are_refused_while_building() {
    let mut builder = Builder::new(Precision::Exact);
    let (x, wide) = (builder.input(WIDTH).unwrap(), builder.input(64).unwrap());
    for (result, message) in [
        (builder.linear(wide, &projection(8, WIDTH)), "should be 8x64"),
        (builder.norm(x, &norm(31)), "not 32 floats"),
        (builder.add(x, wide, 1.0), "the operands are"),
        (builder.linear(x, &with_lora(4)), "the rank is 4, not a multiple of 8"),
        (builder.linear(x, &with_lora(24)), "the down factor is [F32; 512], not 768 floats"),
        (builder.sample(x), "select the output rows first"),
        (builder.attention([wide, x, x], &attention_layer()), "2 heads of 16 do not match"),
        (builder.attention([x; 3], &attention_layer()), "the cache is [F16; 4608]"),
        (builder.upsample(x), "not an image"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_batch_that_would_reach_outside_its_memory_is_refused() {
    let program = decoder(1).unwrap();
    let validate = |corrupt: fn(&mut Batch)| {
        let mut batch = Batch::default();
        batch.push([1, 49, 3], 30, [&[3, 0][..]]);
        batch.adapters = vec![1, NO_ADAPTER, 0];
        let edits =
            batch.push_edits([3, 31].map(|token| LogitBias::adding(token, 1.0)), Some(&[9]));
        batch.outputs.push(OutputRow { row: 2, edits, ..OutputRow::default() });
        corrupt(&mut batch);
        program.validate(LIMITS, &batch, &[])
    };
    validate(|_| {}).unwrap();
    type Corruption = (fn(&mut Batch), &'static str);
    let corruptions: [Corruption; 21] = [
        (Batch::clear, "at least one row"),
        (|batch| batch.tokens[1] = 50, "token id 50 is outside the vocabulary of 50"),
        (|batch| (batch.tokens, batch.adapters) = (vec![0; 4], vec![]), "row 3 is in no sequence"),
        (|batch| batch.tokens[1] = PREVIOUS_OUTPUT, "token id 2147483648 is outside"),
        (|batch| batch.images = 1, "image count of a step is 1"),
        (|batch| batch.tokens.push(0), "3 adapter ids for 4 rows"),
        (|batch| batch.adapters[1] = 2, "adapter 2 in a pool of 2"),
        (|batch| batch.biases[1].token = 32, "token id 32 is outside the vocabulary of 32"),
        (|batch| batch.biases[1].token = 3, "their tokens must ascend"),
        (|batch| batch.biases[0].amount = f32::INFINITY, "biases must be finite"),
        (|batch| batch.biases.truncate(1), "the end of a row's biases is 2"),
        (|batch| batch.biases.resize(65, batch.biases[0]), "bias count of a step is 65"),
        (|batch| batch.masks.clear(), "the end of a mask is 1"),
        (|batch| batch.masks.resize(3, 0), "masks is 3, above the limit of 2"),
        (|batch| batch.tokens.resize(41, 0), "is 41, above the limit of 40"),
        (|batch| batch.pages[1] = 4, "page 4 in a cache of 4"),
        (|batch| batch.pages[0] = NO_PAGE, "in a cache of 4"),
        (|batch| batch.sequences[0].position = 98, "is 101, above the limit of 100"),
        (|batch| batch.sequences[0].position = 64, "the end of a page table"),
        (|batch| batch.outputs[0].row = 3, "output row 3 of 3"),
        (|batch| batch.outputs[0].sampling.temperature = f32::NAN, "the temperature"),
    ];
    for (corrupt, message) in corruptions {
        let error = validate(corrupt).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

/// One recurrent layer with this many slots.
fn recurrent(slots: usize) -> Program {
    let (oracle, heads) = (Oracle::default(), DeltaHeads { key: 1, value: 1, tiled: false });
    let vector = |len| oracle.upload(&vec![0.0; len]).unwrap();
    let layer = DeltaNetLayer {
        heads,
        convolution: vector(heads.channels() * DeltaNet::TAPS),
        decay_rate: vector(1),
        decay_bias: vector(1),
        norm: norm(DeltaNet::DIM),
        state: oracle.alloc(heads.state_spec(slots)).unwrap(),
    };
    let mut builder = Builder::new(Precision::Fast);
    let table = |width| projection(50, width).weight;
    let [qkv, gate, hidden] = [heads.channels(), DeltaNet::DIM, WIDTH]
        .map(|width| builder.embed(&table(width), 1.0).unwrap());
    let scalar = builder.linear(hidden, &projection(1, WIDTH)).unwrap();
    builder.delta_net([qkv, gate, scalar, scalar], &layer).unwrap();
    builder.finish()
}

#[test]
fn row_slots_that_are_out_of_range_or_raced_for_are_refused() {
    const NONE: u32 = RowSlots::NONE;
    // A sequence that goes from slot 0 to slot 1 has these rows. Another goes from 2 to 3.
    for (rows, [first, second], problem) in [
        (3, [4, 5], None),
        (8, [NONE, 5], None),
        (2, [4, 5], Some("a slot for row 1 of a sequence of 2")),
        (9, [4, 5], Some("a slot for row 0 of a sequence of 9")),
        (3, [4, 6], Some("slot 6 in a state of 6")),
        (3, [4, 0], Some("a sequence reads slot 0, and one of its rows writes it")),
        (3, [4, 2], Some("one sequence reads slot 2, and another writes it")),
        (3, [4, 4], Some("two sequences write one slot")),
        (3, [4, 1], Some("two sequences write one slot")),
        (3, [4, 3], Some("two sequences write one slot")),
    ] {
        let mut batch = Batch::default();
        batch.push(vec![1; rows], 5, [&[][..]]);
        batch.set_slots(StateSlots { read: 0, write: 1 });
        batch.set_row_slots(RowSlots([first, second, NONE, NONE, NONE, NONE, NONE]));
        batch.push([1], 5, [&[][..]]);
        batch.set_slots(StateSlots { read: 2, write: 3 });
        let error = recurrent(6).validate(LIMITS, &batch, &[]).err().map(|it| it.to_string());
        assert_eq!(error, problem.map(|it| format!("bad input: {it}")), "{first}, {second}");
    }
}

#[test]
fn slots_that_are_out_of_range_or_raced_for_are_refused() {
    let program = recurrent(3);
    // The position, the slot that is read and the slot that is written, for two sequences.
    for (sequences, problem) in [
        ([(5, 0, 0), (5, 1, 1)], None),
        ([(5, 2, 0), (5, 2, 1)], None),
        ([(0, 9, 0), (0, 0, 1)], None),
        ([(5, 0, 0), (5, 1, 0)], Some("two sequences write one slot")),
        ([(5, 0, 0), (5, 0, 1)], Some("one sequence reads slot 0, and another writes it")),
        ([(5, 3, 0), (5, 1, 1)], Some("slot 3 in a state of 3")),
        ([(5, 0, 0), (0, 1, 3)], Some("slot 3 in a state of 3")),
    ] {
        let mut batch = Batch::default();
        for (position, read, write) in sequences {
            batch.push([1], position, [&[][..]]);
            batch.set_slots(StateSlots { read, write });
        }
        let error = program.validate(LIMITS, &batch, &[]).err().map(|error| error.to_string());
        assert_eq!(error, problem.map(|it| format!("bad input: {it}")), "{sequences:?}");
    }
}

#[test]
fn draws_follow_the_softmax_of_what_the_filters_keep() {
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(4).unwrap();
    let logits = builder.select_outputs(input).unwrap();
    let token = builder.sample(logits).unwrap();
    builder.output(token).unwrap();
    let (draws, warm) = (20_000, Sampling { temperature: 1.0, ..Sampling::default() });
    let limits = Limits { outputs: draws, ..Limits::rows(1) };
    let mut executable = Oracle::default().compile(&builder.finish(), limits).unwrap();
    for (sampling, weights) in [
        (warm, [1.0, 4.0, 2.0, 3.0]),
        (Sampling { temperature: 0.5, ..warm }, [1.0, 16.0, 4.0, 9.0]),
        (Sampling { top_k: 3, ..warm }, [0.0, 4.0, 2.0, 3.0]),
        (Sampling { top_p: 0.75, ..warm }, [0.0, 4.0, 2.0, 3.0]),
        (Sampling { top_k: 3, top_p: 0.75, ..warm }, [0.0, 4.0, 0.0, 3.0]),
        (Sampling { min_p: 0.6, ..warm }, [0.0, 4.0, 0.0, 3.0]),
    ] {
        let output =
            |seed| OutputRow { sampling: Sampling { seed, ..sampling }, ..OutputRow::default() };
        let batch = Batch { outputs: (0..draws as u32).map(output).collect(), ..Batch::of_rows(1) };
        executable.run(&batch, &[&[1.0, 4.0, 2.0, 3.0].map(f32::ln)]).unwrap();
        for (token, weight) in (0..).zip(weights) {
            let found = executable.output(0).iter().filter(|&&id| id == token).count() as f64
                / draws as f64;
            let expected = weight / weights.iter().sum::<f64>();
            assert!((found - expected).abs() < 0.012, "{sampling:?}: {token} has {found}");
        }
    }
}

#[test]
fn top_log_probs_come_from_the_logits_before_processing() {
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(4).unwrap();
    let logits = builder.select_outputs(input).unwrap();
    let processed = builder.process_logits(logits).unwrap();
    let token = builder.sample(processed).unwrap();
    let (ids, log_probs) = builder.top_log_probs(logits, token).unwrap();
    builder.output(ids).unwrap();
    builder.output(log_probs).unwrap();
    let limits = Limits { outputs: 1, ..Limits::rows(1) };
    let mut executable = Oracle::default().compile(&builder.finish(), limits).unwrap();

    // The mask forbids the likeliest token, and the bias lifts the least likely over the rest.
    let mut batch = Batch::of_rows(1);
    let edits = batch.push_edits([LogitBias::adding(0, 2.0)], Some(&[0b1101]));
    batch.outputs.push(OutputRow { edits, top_log_probs: true, ..OutputRow::default() });
    executable.run(&batch, &[&[1.0, 4.0, 2.0, 3.0].map(f32::ln)]).unwrap();
    assert_eq!(executable.output(0)[..6], [0, 1, 3, 2, 0, NO_TOKEN]);
    for (found, expected) in executable.floats(1).iter().zip([0.1, 0.4, 0.3, 0.2, 0.1, 1.0]) {
        assert!((found.exp() - expected).abs() < 1e-6, "{found}");
    }
}

/// The oracle, but it runs fused programs and multiplies every vector that it is given by
/// `vector_scale`.
struct FusingOracle {
    oracle: Oracle,
    vector_scale: f32,
}

impl Device for FusingOracle {
    fn caps(&self) -> &Caps {
        self.oracle.caps()
    }
    fn free_memory(&self) -> Option<usize> {
        None
    }
    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(vec![])
    }
    fn load(&self, weight: &Packed) -> Result<Weight> {
        self.oracle.load(weight)
    }
    fn load_filter(&self, weights: &Packed, _: ConvWindow, _: Precision) -> Result<Weight> {
        self.oracle.load(weights)
    }
    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        self.oracle.alloc(spec)
    }
    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        self.oracle.write(tensor, offset, bytes)
    }
    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.oracle.read(tensor, offset, bytes)
    }
    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        self.oracle.compile(&program.fused(), limits)
    }
    fn upload(&self, values: &[f32]) -> Result<Tensor> {
        self.oracle
            .upload(&values.iter().map(|value| value * self.vector_scale).collect::<Vec<_>>())
    }
}

#[test]
fn fusion_keeps_results_and_conformance_notices_a_wrong_one() {
    let failures = |vector_scale, prefix| {
        conformance::failures(
            Arc::new(FusingOracle { oracle: Oracle::default(), vector_scale }),
            prefix,
        )
        .unwrap()
    };
    for prefix in [
        "linear/fused/feed-forward/unlike",
        "low-rank/output-rows",
        "experts/Q8_0",
        "image/residual-block/widening",
    ] {
        assert_eq!(failures(1.0, prefix), [""; 0]);
        assert_eq!(failures(1.02, prefix).len(), 2, "{prefix}");
        assert_eq!(failures(f32::NAN, prefix).len(), 2, "{prefix}");
    }
}

#[test]
fn an_op_that_would_overwrite_its_own_norm_weight_is_refused() {
    let (mut builder, norm) = (Builder::new(Precision::Fast), norm(WIDTH));
    let input = builder.input(WIDTH).unwrap();
    let normed = builder.norm(input, &norm).unwrap();
    builder.store(normed, &norm.weight).unwrap();
    let error = plan(&builder.finish(), Limits::rows(1), usize::MAX).unwrap_err().to_string();
    assert!(error.contains("writes the tensor [F32; 32] and also uses it"), "{error}");
}
