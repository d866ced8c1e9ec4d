// The recurrence of DeltaNet prefill. For each row of a sequence in order:
//   S = decay * S;  S += k (strength * (v - Sᵀk))ᵀ;  output = Sᵀq
//
// The columns of S do not depend on each other, so a workgroup takes GROUP_COLUMNS of one head's,
// and keeps them in registers for the whole sequence. A thread holds one column, for one of SLICES
// slices of the keys, so each row needs one barrier to add up Sᵀk. Rows pass through workgroup
// memory in blocks of BLOCK_ROWS, which are prefetched one block ahead.

#include delta_net

// From delta_net_convolve.wgsl.
@group(0) @binding(auto) var<storage> convolved: array<vec4<f32>>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

const GROUP_COLUMNS = THREADS / SLICES;
const HEAD_GROUPS = DIM / GROUP_COLUMNS;
const VALUE_QUADS = GROUP_COLUMNS / 4u;

// For each row of the block: its query and key, this workgroup's values, its decay and strength,
// and each thread's part of Sᵀq.
var<workgroup> queries_keys: array<vec4<f32>, BLOCK_ROWS * 2u * QUADS>;
var<workgroup> values: array<f32, BLOCK_ROWS * GROUP_COLUMNS>;
var<workgroup> gates: array<vec2<f32>, BLOCK_ROWS>;
var<workgroup> partial_results: array<f32, BLOCK_ROWS * THREADS>;
// Each thread's part of Sᵀk. Even and odd rows have a half each, which saves a second barrier.
var<workgroup> partial_recalls: array<f32, 2u * THREADS>;

// What one thread loads of a block.
struct Prefetched {
    queries_keys: array<vec4<f32>, LOADS>,
    values: vec4<f32>,
    gate_inputs: vec2<f32>,
}

// Rows past the sequence's end repeat its last.
fn row_at(tile: QueryTile, offset: u32) -> u32 {
    return tile.sequence_first + min(offset, tile.sequence_count - 1u);
}

fn prefetch(tile: QueryTile, head: u32, first_column: u32, start: u32) -> Prefetched {
    const ROW_QUADS = QKV_HEADS * QUADS;
    var next: Prefetched;
#unroll n LOADS
    let at = n * THREADS + thread;
    let row = row_at(tile, start + at / (2u * QUADS));
    next.queries_keys[n] = convolved[row * ROW_QUADS + channel_quad(head, at % (2u * QUADS))];
#end
    let value_quad = channel_quad(head, 2u * QUADS + first_column / 4u + thread % VALUE_QUADS);
    let value_row = row_at(tile, start + thread / VALUE_QUADS % BLOCK_ROWS);
    next.values = convolved[value_row * ROW_QUADS + value_quad];
    next.gate_inputs = gate_inputs(row_at(tile, start + thread % BLOCK_ROWS), head);
    return next;
}

fn stage(next: ptr<function, Prefetched>, head: u32) {
#unroll n LOADS
    queries_keys[n * THREADS + thread] = (*next).queries_keys[n];
#end
    if thread < BLOCK_ROWS * VALUE_QUADS {
#unroll n 4
        values[4u * thread + n] = (*next).values[n];
#end
    }
    if thread < BLOCK_ROWS {
        gates[thread] = decay_and_strength((*next).gate_inputs, head);
    }
}

// Takes one row of the block into this thread's part of S.
fn update_state(held: ptr<function, array<vec4<f32>, SLICE_QUADS>>, row: u32) {
    let column = thread % GROUP_COLUMNS;
    let query_at = row * 2u * QUADS + thread / GROUP_COLUMNS * SLICE_QUADS;
    let recalls_at = row % 2u * THREADS;
    let own_gates = gates[row];
    let value = values[row * GROUP_COLUMNS + column];

    var keys: array<vec4<f32>, SLICE_QUADS>;
    var queries: array<vec4<f32>, SLICE_QUADS>;
    var products = vec4(0.0);
#unroll n SLICE_QUADS
    keys[n] = queries_keys[query_at + QUADS + n];
    products += (*held)[n] * keys[n];
#end
    partial_recalls[recalls_at + thread] = dot(products, vec4(1.0));
    // This work does not need the other threads' parts, so it fills the wait for them.
#unroll n SLICE_QUADS
    queries[n] = queries_keys[query_at + n];
    (*held)[n] *= own_gates.x;
#end
    workgroupBarrier();

    var recalled = 0.0;
#unroll slice SLICES
    recalled += partial_recalls[recalls_at + slice * GROUP_COLUMNS + column];
#end
    let update = own_gates.y * (value - own_gates.x * recalled);
    products = vec4(0.0);
#unroll n SLICE_QUADS
    (*held)[n] += update * keys[n];
    products += (*held)[n] * queries[n];
#end
    partial_results[row * THREADS + thread] = dot(products, vec4(1.0));
}

fn scan(tile: QueryTile, head: u32, first_column: u32) {
    let column = thread % GROUP_COLUMNS;
    let state_at = thread / GROUP_COLUMNS * SLICE_QUADS * DIM + first_column + column;
    var held: array<vec4<f32>, SLICE_QUADS>;
#unroll n SLICE_QUADS
    held[n] = load_state(tile, head, state_at + n * DIM);
#end
    var next = prefetch(tile, head, first_column, 0u);
    for (var start = 0u; start < tile.sequence_count; start += BLOCK_ROWS) {
        stage(&next, head);
        workgroupBarrier();
        next = prefetch(tile, head, first_column, start + BLOCK_ROWS);
        let count = min(tile.sequence_count - start, BLOCK_ROWS);
        for (var row = 0u; row < count; row++) {
            update_state(&held, row);
        }
        workgroupBarrier();
        for (var row = thread / GROUP_COLUMNS; row < count; row += SLICES) {
            var result = 0.0;
#unroll slice SLICES
            result += partial_results[row * THREADS + slice * GROUP_COLUMNS + column];
#end
            let own_head = (tile.sequence_first + start + row) * VALUE_HEADS + head;
            output[own_head * DIM + first_column + column] = result;
        }
    }
#unroll n SLICE_QUADS
    store_state(tile.write_slot, head, state_at + n * DIM, held[n]);
#end
}

// Replaces the history of one of the head's OWN_QUADS with the sequence's last three rows.
fn update_history(tile: QueryTile, head: u32, own: u32) {
    var rows: array<vec4<f32>, 3>;
#unroll row 3
    rows[row] = convolution_input(tile, head, own, tile.sequence_count + row);
#end
#unroll row 3
    store_state(tile.write_slot, head, HISTORY_AT + row * OWN_QUADS + own, rows[row]);
#end
}

fn run(group: u32) {
    let end = end_of_tiles(group / (VALUE_HEADS * HEAD_GROUPS));
    if end == 0u {
        return;
    }
    let tile = tile_record(batch.query_tiles_at, end - 1u);
    let head = group / HEAD_GROUPS % VALUE_HEADS;
    scan(tile, head, group % HEAD_GROUPS * GROUP_COLUMNS);
    if group % HEAD_GROUPS == 0u && thread < OWN_QUADS {
        update_history(tile, head, thread);
    }
}
