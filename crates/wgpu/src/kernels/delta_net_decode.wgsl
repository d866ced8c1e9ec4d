// All of Gated DeltaNet, as `DeltaNet` defines it, for sequences that are decoding. The state is read
// once and stays in registers from row to row. It is written after the last row, and after each row
// that has a row slot. Without DRAFTS, every sequence has one row. With PREFILLS, the sequences that
// are cut into query tiles come here too.
//
// A workgroup takes one value head of one sequence. A thread holds one column of S, for one of
// SLICES slices of the keys.

#include delta_net
#include reduce

@group(0) @binding(auto) var<storage> gate: array<f32>;
@group(0) @binding(auto) var<storage> norm_weight: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

// The query, key and value after the convolution, before the L2 norms.
var<workgroup> convolved: array<vec4<f32>, OWN_QUADS>;
// Each thread's part of Sᵀk and of sum(k²), and the same for q.
var<workgroup> key_partials: array<vec2<f32>, THREADS>;
var<workgroup> query_partials: array<vec2<f32>, THREADS>;

// This thread's part of S.
var<private> held: array<vec4<f32>, SLICE_QUADS>;

// What one thread loads of a row.
struct RowInputs {
    // Only the first OWN_QUADS threads have one.
    quad: vec4<f32>,
    output_gate: f32,
    gate_inputs: vec2<f32>,
    // The slot that receives the state after this row, or NO_SLOT.
    slot: u32,
}

fn state_at(quad: u32) -> u32 {
    return (thread / DIM * SLICE_QUADS + quad) * DIM + thread % DIM;
}

fn output_at(row: u32, head: u32) -> u32 {
    return (row * VALUE_HEADS + head) * DIM + thread % DIM;
}

fn fetch_row(tile: QueryTile, head: u32, offset: u32) -> RowInputs {
    let row = tile.first + offset;
    var inputs =
        RowInputs(vec4(0.0), gate[output_at(row, head)], gate_inputs(row, head), tile.write_slot);
    if thread < OWN_QUADS {
        inputs.quad = convolution_input(tile, head, thread, 3u + offset);
    }
    if DRAFTS && offset + 1u < tile.sequence_count {
        inputs.slot = row_slot(tile, offset);
    }
    return inputs;
}

// Takes the row in `convolved` into S, and returns this thread's column of Sᵀq.
fn update_state(head: u32, gates: vec2<f32>, slot: u32) -> f32 {
    let column = thread % DIM;
    let first_quad = thread / DIM * SLICE_QUADS;
    var key_sums = vec2(0.0);
#unroll n SLICE_QUADS
    let key = convolved[QUADS + first_quad + n];
    key_sums += vec2(dot(held[n], key), dot(key, key));
#end
    key_partials[thread] = key_sums;
    workgroupBarrier();
    key_sums = vec2(0.0);
#unroll slice SLICES
    key_sums += key_partials[slice * DIM + column];
#end
    let key_factor = l2_factor(key_sums.y);
    let value = convolved[2u * QUADS + column / 4u][column % 4u];
    let update = key_factor * gates.y * (value - gates.x * key_factor * key_sums.x);

    var query_sums = vec2(0.0);
#unroll n SLICE_QUADS
    held[n] = fma(vec4(update), convolved[QUADS + first_quad + n], gates.x * held[n]);
    if !DRAFTS || slot != NO_SLOT {
        store_state(slot, head, state_at(n), held[n]);
    }
    let query = convolved[first_quad + n];
    query_sums += vec2(dot(held[n], query), dot(query, query));
#end
    query_partials[thread] = query_sums;
    workgroupBarrier();
    query_sums = vec2(0.0);
#unroll slice SLICES
    query_sums += query_partials[slice * DIM + column];
#end
    return query_sums.x * l2_factor(query_sums.y) * QUERY_SCALE;
}

fn run_sequence(tile: QueryTile, head: u32) {
    // All loads come before the first barrier, so that their latencies overlap.
#unroll n SLICE_QUADS
    held[n] = load_state(tile, head, state_at(n));
#end
    let weight = norm_weight[thread % DIM];
    var next = fetch_row(tile, head, 0u);
    // The convolution's taps, and its history of three rows.
    var filters: mat4x4<f32>;
    var history: mat3x4<f32>;
    if thread < OWN_QUADS {
        filters = convolution[channel_quad(head, thread)];
#unroll row 3
        history[row] = convolution_input(tile, head, thread, row);
#end
    }

    let count = select(1u, tile.sequence_count, DRAFTS);
    for (var offset = 0u; offset < count; offset++) {
        let inputs = next;
        if offset + 1u < count {
            next = fetch_row(tile, head, offset + 1u);
        }
        let gates = decay_and_strength(inputs.gate_inputs, head);
        if thread < OWN_QUADS {
            convolved[thread] =
                convolve(filters, mat4x4(history[0], history[1], history[2], inputs.quad));
            history = mat3x4(history[1], history[2], inputs.quad);
            if !DRAFTS || inputs.slot != NO_SLOT {
#unroll row 3
                store_state(inputs.slot, head, HISTORY_AT + row * OWN_QUADS + thread, history[row]);
#end
            }
        }
        workgroupBarrier();
        let result = update_state(head, gates, inputs.slot);
        // Every slice has the whole result, so the mean over threads is the mean over columns.
        let mean_square = workgroup_sum(result * result) / f32(THREADS);
        if thread < DIM {
            output[output_at(tile.first + offset, head)] =
                result * inverseSqrt(mean_square + EPSILON) * gated(inputs.output_gate, weight);
        }
    }
}

fn run(group: u32) {
    let index = group / VALUE_HEADS + select(batch.query_tiles, 0u, PREFILLS);
    if index >= batch.query_tiles + batch.decodes {
        return;
    }
    let tile = query_tile_of(index);
    if !PREFILLS || tile.first == tile.sequence_first {
        run_sequence(tile, group % VALUE_HEADS);
    }
}
