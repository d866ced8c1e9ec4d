//! A tiny seeded BERT, for `quantmill check` to hold to the oracle.

use quantmill_graph::conformance::{Case, Rounding};
use quantmill_graph::{self as graph, AXES, Batch, Device, Limits, OutputRow, Precision};
use serde_json::json;

use super::{POSITION_AXIS, Stages, TYPE_AXIS, bert};
use crate::Architecture;
use crate::conformance::seeded_weights;
use crate::keys::Keys;
use crate::trace::{Shapes, Trace};

const VOCABULARY: usize = 96;
const HIDDEN: usize = 128;
/// The texts of each step. Their lengths lie on both sides of a page and of the decode kernels' limit.
const STEPS: [&[usize]; 2] = [&[70, 1, 33, 3, 32], &[5]];

/// The cases `model/bert/fast` and `model/bert/exact`.
pub fn cases() -> [Case; 2] {
    [(Precision::Fast, "fast"), (Precision::Exact, "exact")].map(|(precision, suffix)| {
        let run = move |device: &dyn Device, _| embeddings(precision, device);
        Case::of_rows(format!("model/bert/{suffix}"), precision, Rounding::Half, HIDDEN, run)
    })
}

fn embeddings(precision: Precision, device: &dyn Device) -> graph::Result<Vec<f32>> {
    let config = json!({
        "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 96,
        "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 70,
    });
    let build = |keys: &mut Keys, model: &mut Trace| {
        let hidden_states = (bert::FAMILY.build)(keys, model)?;
        Stages::default().apply(model, hidden_states)
    };
    let keys = Keys::of_checkpoint(&config, bert::FAMILY.defaults);
    let architecture = Architecture::trace_for(None, &bert::FAMILY, build, keys, &Shapes::new())
        .map_err(|error| graph::Error::Input(error.to_string()))?;
    let limits = Limits { tokens: 140, sequences: 5, outputs: 5, images: 0, context: 70 };
    let weights = seeded_weights(&architecture, device)?;
    let program = super::bind(&architecture, weights, device, limits, precision)?;
    let (mut executable, mut embeddings) = (device.compile(&program, limits)?, vec![]);
    for lengths in STEPS {
        let mut batch = Batch::default();
        for &length in lengths {
            let tokens = (0..length).map(|at| ((length + 7 * at) % VOCABULARY) as u32);
            let row = batch.push_bidirectional(tokens).start;
            batch.set_coordinates((0..length as u32).map(|at| {
                let mut coordinates = [0; AXES];
                (coordinates[POSITION_AXIS], coordinates[TYPE_AXIS]) = (at, u32::from(at > 20));
                coordinates
            }));
            batch.outputs.push(OutputRow { row, pooled: length, ..OutputRow::default() });
        }
        executable.run(&batch, &[])?;
        embeddings.extend(executable.floats(0));
    }
    Ok(embeddings)
}
