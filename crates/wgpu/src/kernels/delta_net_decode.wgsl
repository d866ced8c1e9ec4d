// All of Gated DeltaNet, as `DeltaNet` defines it, for sequences with one row. The state is read
// and written once.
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

// Convolves one of the head's OWN_QUADS, and moves its history on by a row.
fn convolve_quad(tile: QueryTile, head: u32, own: u32) -> vec4<f32> {
    let filters = convolution[channel_quad(head, own)];
    var window: mat4x4<f32>;
#unroll row 4
    window[row] = convolution_input(tile, head, own, row);
#end
#unroll row 3
    store_state(tile, head, HISTORY_AT + row * OWN_QUADS + own, window[row + 1u]);
#end
    return convolve(filters, window);
}

fn run(group: u32) {
    if group / VALUE_HEADS >= batch.decodes {
        return;
    }
    let tile = tile_record(batch.decodes_at, group / VALUE_HEADS);
    let head = group % VALUE_HEADS;
    let column = thread % DIM;
    let first_quad = thread / DIM * SLICE_QUADS;

    // All loads come before the first barrier, so that their latencies overlap.
    var held: array<vec4<f32>, SLICE_QUADS>;
#unroll n SLICE_QUADS
    held[n] = load_state(tile, head, (first_quad + n) * DIM + column);
#end
    let output_at = (tile.first * VALUE_HEADS + head) * DIM + column;
    let output_factor = gated(gate[output_at], norm_weight[column]);
    let gates = decay_and_strength(gate_inputs(tile.first, head), head);
    if thread < OWN_QUADS {
        convolved[thread] = convolve_quad(tile, head, thread);
    }
    workgroupBarrier();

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
    let updated = gates.x * held[n] + update * convolved[QUADS + first_quad + n];
    store_state(tile, head, (first_quad + n) * DIM + column, updated);
    let query = convolved[first_quad + n];
    query_sums += vec2(dot(updated, query), dot(query, query));
#end
    query_partials[thread] = query_sums;
    workgroupBarrier();
    query_sums = vec2(0.0);
#unroll slice SLICES
    query_sums += query_partials[slice * DIM + column];
#end
    let result = query_sums.x * l2_factor(query_sums.y) * QUERY_SCALE;
    // Every slice has the whole result, so the mean over threads is the mean over columns.
    let mean_square = workgroup_sum(result * result) / f32(THREADS);
    if thread < DIM {
        output[output_at] = result * inverseSqrt(mean_square + EPSILON) * output_factor;
    }
}
