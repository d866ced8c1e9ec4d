//! Building, fusing, planning and validating the programs of encoders, on the oracle.

use quantmill_graph::{
    Activation, AttentionLayer, Batch, Builder, Device, Element, Heads, KvCache, LayerNorm, Limits,
    Mask, Norm, Op, Oracle, OutputRow, Precision, Program, Projection, Result, Rope, Rows, Tensor,
    plan,
};
use quantmill_quant::{Format, Packed, Shape};

const WIDTH: usize = 32;
const LIMITS: Limits = Limits { tokens: 40, sequences: 2, outputs: 2, images: 0, context: 40 };

fn ones(len: usize) -> Tensor {
    Oracle::default().upload(&vec![1.0; len]).unwrap()
}

fn square() -> Projection {
    let packed = Packed::random(Format::F32, Shape::matrix(WIDTH, WIDTH), 1).unwrap();
    Projection::of(Oracle::default().load(&packed).unwrap())
}

fn layer() -> AttentionLayer {
    let heads = Heads { query: 2, key_value: 2, dim: 16 };
    let spec = KvCache::spec(heads, LIMITS.scratch_pages(), Element::F16);
    let [keys, values] = [(); 2].map(|()| Oracle::default().alloc(spec).unwrap());
    let rope = Rope { frequencies: ones(4), magnitude: 1.0, axes: None };
    AttentionLayer {
        mask: Mask::ByRow,
        ..AttentionLayer::new(heads, rope, KvCache { keys, values })
    }
}

/// Two layers with one KV cache and a window, then both kinds of pooling.
fn encoder() -> Result<Program> {
    let (mut builder, layer) =
        (Builder::new(Precision::Fast), AttentionLayer { window: Some(3), ..layer() });
    let mut x = builder.embed_coordinate(&square().weight, 1)?;
    for _ in 0..2 {
        x = builder.attention([x; 3], &layer)?;
    }
    builder.pool(x)?;
    builder.merge_rows(x, 2)?;
    Ok(builder.finish())
}

#[test]
fn a_batch_that_would_reach_outside_its_memory_is_refused() {
    let validate = |corrupt: fn(&mut Batch)| {
        let mut batch = Batch::default();
        batch.push([0; 6], 0, [&[0][..]; 2]);
        batch.set_last_visible([5; 6]);
        batch.set_coordinates([[99, 31, 99, 99]; 6]);
        batch.patches = vec![1..2, 4..6];
        batch.outputs.push(OutputRow { row: 4, pooled: 2, ..OutputRow::default() });
        corrupt(&mut batch);
        encoder().unwrap().validate(LIMITS, &batch, &[])
    };
    validate(|_| {}).unwrap();
    type Corruption = (fn(&mut Batch), &'static str);
    let corruptions: [Corruption; 11] = [
        (|batch| batch.last_visible[0] = 6, "a row sees is 6, above the limit of 5"),
        (|batch| batch.last_visible[4] = 1, "row 4 sees nothing within its window"),
        (|batch| batch.last_visible.push(0), "last visible positions is 7"),
        (|batch| batch.coordinates[2][1] = 32, "has 32 rows, and so no row 32"),
        (|batch| batch.coordinates.push([0; 4]), "coordinates is 7"),
        (|batch| batch.patches[1] = 4..7, "the patches 4..7 are not among rows 2..6"),
        (|batch| batch.patches[1] = 1..3, "the patches 1..3 are not among rows 2..6"),
        (|batch| batch.outputs[0].pooled = 3, "takes 3 rows from row 4 of 6"),
        (|batch| batch.outputs[0].pooled = 0, "takes 0 rows from row 4 of 6"),
        (
            |batch| (batch.outputs[0].row, batch.outputs[0].pooled) = (5, 1),
            "takes 2 rows from row 5",
        ),
        (|batch| batch.sequences[0].position = 1, "each sequence must be whole in one step"),
    ];
    for (corrupt, message) in corruptions {
        let error = validate(corrupt).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn operands_that_do_not_fit_are_refused_while_building() {
    let (mut builder, layer) = (Builder::new(Precision::Fast), layer());
    let spaces = [Rows::Tokens, Rows::Outputs, Rows::Text, Rows::Patches];
    let [x, outputs, text, patches] = spaces.map(|rows| builder.input_in(rows, WIDTH).unwrap());
    builder.attention([x; 3], &layer).unwrap();
    for (result, message) in [
        (builder.join(patches, text), "cannot be put among Patches rows"),
        (builder.add_patches(text, patches), "cannot be put among Text rows"),
        (builder.gather(text, Rows::Outputs), "selected already"),
        (builder.gather(x, Rows::Images), "not a selection of the tokens"),
        (builder.add_scaled(x, x, &ones(31)), "not 32 floats"),
        (builder.head_norm(x, &Norm { weight: ones(5), epsilon: 0.0 }), "5 does not divide"),
        (builder.activation(x, Activation::ClampedSwiglu), "needs a gate"),
        (builder.embed_coordinate(&square().weight, 4), "no axis 4"),
        (builder.shared_attention(outputs, &layer), "cannot attend from Outputs alone"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_norm_of_each_head_is_not_folded_into_a_linear_op() {
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(WIDTH).unwrap();
    let normed = builder.head_norm(input, &Norm { weight: ones(16), epsilon: 0.0 }).unwrap();
    builder.linear(normed, &square()).unwrap();
    assert!(matches!(builder.finish().fused().ops(), [Op::Norm { .. }, Op::Linear(_)]));
}

#[test]
fn ops_that_a_back_end_may_fuse_share_no_buffer() {
    let mut builder = Builder::new(Precision::Fast);
    let input = builder.input(WIDTH).unwrap();
    let norm = LayerNorm { weight: None, bias: None, epsilon: 0.0 };
    let normed = builder.layer_norm(input, &norm).unwrap();
    let hidden = builder.linear(normed, &square()).unwrap();
    builder.activation(hidden, Activation::Gelu).unwrap();
    assert_eq!(plan(&builder.finish(), LIMITS, usize::MAX).unwrap().buffer_bytes.len(), 4);
}

#[test]
fn the_fit_of_gelu_is_within_its_stated_error() {
    let mut builder = Builder::new(Precision::Exact);
    let input = builder.input(1).unwrap();
    let output = builder.activation(input, Activation::ErfGelu).unwrap();
    builder.output(output).unwrap();
    let inputs = Vec::from_iter((-1000..1000_i16).map(|step| f32::from(step) / 100.0));
    let mut oracle = Oracle::default().compile(&builder.finish(), Limits::rows(2000)).unwrap();
    oracle.run(&Batch::of_rows(2000), &[&inputs]).unwrap();
    // Φ(1), from tables.
    assert!((oracle.floats(0)[1100] - 0.841_344_7).abs() < 1e-7);
    // The error is even, and the oracle's results are small enough for f32 only below 0.
    for (&x, &exact) in inputs.iter().zip(oracle.floats(0)).take(1000) {
        let (x, square) = (f64::from(x), f64::from((x * x).min(Activation::ERF_GELU_RANGE)));
        let fit =
            Activation::ERF_GELU.iter().rfold(0.0, |sum, &term| sum * square + f64::from(term));
        assert!((x / (1.0 + (-x * fit).exp()) - f64::from(exact)).abs() < 2e-7, "at {x}");
    }
}
