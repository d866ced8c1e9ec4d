//! Describes an op for a profile: its name, and the minimum memory traffic and arithmetic that it
//! needs.

use quantmill_graph::{
    Attention, Batch, Epilogue, ImageOp, KernelTime, Op, Program, Rows, Sequence, Weight,
};

pub fn describe(
    program: &Program,
    batch: &Batch,
    op: &Op,
    rows: usize,
    seconds: f64,
) -> KernelTime {
    let weights = op.constants().0;
    let weight_bytes: usize = weights.iter().map(|weight| weight.resident_bytes()).sum();
    let matrix = |weight: &&Weight| weight.shape().rows * weight.shape().columns;
    let matmul = (weight_bytes, 2 * rows * weights.iter().map(matrix).sum::<usize>());
    // Each sequence's state is read and written once.
    let recurrent = op.recurrent_state().map_or((0, 0), |state| {
        (2 * state.spec(batch.sequences.len()).bytes(), rows * state.row_flops)
    });
    let (kind, (bytes, flops)) = match op {
        Op::Linear(op) => match op.epilogue {
            Epilogue::Separate(_) => ("linear", matmul),
            Epilogue::Gate { .. } => ("linear+gate", matmul),
            Epilogue::Add { .. } => ("linear+add", matmul),
        },
        Op::Route(_) => ("route", matmul),
        Op::Experts(op) => {
            // At best, all rows select the same `top_k` experts.
            let top_k = program[op.selection.experts].width;
            ("experts", (weight_bytes / op.up.shape().stack * top_k, matmul.1 * top_k))
        }
        Op::Attention(op) => ("attention", attention_work(batch, op, program[op.queries].rows)),
        Op::DeltaNet(_) => ("delta-net", recurrent),
        Op::Mamba(_) => ("mamba", recurrent),
        Op::ShortConvolution(_) => ("short convolution", recurrent),
        Op::HeadLinear { projection, .. } => {
            ("head linear", (weight_bytes, matmul.1 * projection.shape().stack))
        }
        Op::Embed { table, .. } => ("embed", (weight_bytes / table.shape().rows * rows, 0)),
        Op::Image(op) => match *op {
            ImageOp::Convolution(ref op) => {
                ("convolution", (weight_bytes, matmul.1 * program.image_shape(op.output).pixels()))
            }
            ImageOp::Attention { keys, .. } => {
                let image_shape = program.image_shape(keys);
                ("attention", (0, 4 * rows * image_shape.pixels() * image_shape.elements()))
            }
            ImageOp::Statistics { .. } => ("statistics", (0, 0)),
            ImageOp::Activate { .. } => ("activate", (0, 0)),
            ImageOp::Upsample { .. } => ("upsample", (0, 0)),
            ImageOp::Add { .. } => ("add", (0, 0)),
        },
        Op::Norm { .. } => ("norm", (0, 0)),
        Op::PostNorm { .. } => ("post-norm", (0, 0)),
        Op::Gate { .. } => ("gate", (0, 0)),
        Op::Add { .. } => ("add", (0, 0)),
        Op::Softcap { .. } => ("softcap", (0, 0)),
        Op::LayerNorm { .. } => ("layer norm", (0, 0)),
        Op::Activate { .. } => ("activate", (0, 0)),
        Op::Clamp { .. } => ("clamp", (0, 0)),
        Op::Permute { .. } => ("permute", (0, 0)),
        Op::Affine(_) => ("affine", (0, 0)),
        Op::Gather { .. } => ("gather", (0, 0)),
        Op::Scatter { .. } => ("scatter", (0, 0)),
        Op::Pool { .. } => ("pool", (0, 0)),
        Op::ProcessLogits { .. } => ("process_logits", (0, 0)),
        Op::TopLogProbs { .. } => ("top_log_probs", (0, 0)),
        Op::Exchange { .. } => ("exchange", (0, 0)),
        Op::Sample { .. } => ("sample", (0, 0)),
        Op::LogProb { .. } => ("log-probability", (0, 0)),
    };
    let shapes = weights.iter().map(|weight| format!(" {} {}", weight.format(), weight.shape()));
    let image_shape = program[op.writes()[0]].image_shape;
    let shapes = shapes.chain(
        image_shape.map(|image_shape| format!(" to {}x{}", image_shape.height, image_shape.width)),
    );
    let values = op.reads().into_iter().chain(op.writes()).map(|value| program[value].bytes(rows));
    KernelTime {
        name: shapes.fold(kind.into(), |name, shape| name + &shape),
        seconds,
        idle_seconds: 0.0,
        bytes: bytes + values.sum::<usize>(),
        flops,
    }
}

/// The bytes read from the KV cache, and the floating-point operations.
fn attention_work(batch: &Batch, op: &Attention, rows: Rows) -> (usize, usize) {
    let sequences: Vec<Sequence> = match rows {
        Rows::Outputs => batch.output_sequences().collect(),
        _ => batch.sequences.clone(),
    };
    let each = sequences.iter().map(|sequence| op.layer.work(batch, sequence));
    each.fold((0, 0), |sum, work| (sum.0 + work.0, sum.1 + work.1))
}
