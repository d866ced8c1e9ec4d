//! Gives each op of an unfused program its device.
//!
//! | Op | Runs |
//! |---|---|
//! | One with weights | Where they are, or where they are streamed to |
//! | Attention, or a recurrent op | Where its state is, which is first put on the layer's owner |
//! | A norm | On each device that reads its result, so that it can be fused there |
//! | Any other | With the op before it, not counting lookups and experts |

use quantmill_graph::{Location, Op, Program, Result, Rows, Tensor};

use crate::device::{Shared, Site, SpreadWeight};
use crate::tensor::SpreadTensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignment {
    On(usize),
    /// On a GPU, with weights that the host streams to it.
    Streamed(usize),
    WithItsReaders,
}

/// The assignment of each op. KV caches and recurrent states are allocated on the way.
pub fn assign(shared: &Shared, program: &Program, streams: bool) -> Result<Vec<Assignment>> {
    let mut sites = vec![];
    for op in program.ops() {
        let weights = op.constants().0.into_iter().map(|weight| weight.storage::<SpreadWeight>());
        let weights = weights.collect::<Result<Vec<_>>>()?;
        // Streaming pays only for many rows, so not for a lookup or for an op on the output rows.
        let is_streamed = streams
            && !matches!(op, Op::Embed { .. })
            && program.rows_of(op) != Rows::Outputs
            && weights.iter().all(|weight| weight.streamed.is_some());
        sites.push(weights.first().map(|weight| (weight.site, is_streamed)));
    }

    let is_lookup = |op: &Op| matches!(op, Op::Embed { .. });
    let mut layers = program.ops().iter().zip(&sites).filter(|(op, _)| !is_lookup(op));
    let mut owner = layers.find_map(|(_, site)| *site).map_or(0, |(site, _)| site.owner);
    let (mut current, mut assignments) = (owner, vec![]);
    for (op, site) in program.ops().iter().zip(sites) {
        assignments.push(match (op, site, state_of(op)) {
            (Op::Embed { .. }, Some((site, _)), _) => Assignment::On(site.holder),
            (_, Some((Site { holder, owner: own }, is_streamed)), _) => {
                owner = own;
                if !matches!(op, Op::Experts(_)) {
                    current = if is_streamed { owner } else { holder };
                }
                if is_streamed { Assignment::Streamed(owner) } else { Assignment::On(holder) }
            }
            (.., Some(state)) => {
                let state = SpreadTensor::of(state, shared)?;
                current = state.home().unwrap_or(owner);
                state.on(current).map(|_| Assignment::On(current))?
            }
            (Op::Norm { output, .. }, ..)
                if matches!(program[*output].location, Location::Scratch)
                    && !program.outputs().contains(output) =>
            {
                Assignment::WithItsReaders
            }
            _ => Assignment::On(current),
        });
    }
    Ok(assignments)
}

/// The keys of an op's KV cache, or its recurrent state.
fn state_of(op: &Op) -> Option<&Tensor> {
    match op {
        Op::Attention(op) => Some(&op.layer.cache.keys),
        _ => op.recurrent_state().map(|state| state.tensor),
    }
}
