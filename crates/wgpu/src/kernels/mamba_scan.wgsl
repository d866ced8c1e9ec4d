// The recurrence of Mamba-2, as `Mamba` defines it, up to its norm. For each row of a sequence in order:
//   S = decay * S + step * u Bᵀ;  output = (S C + skip * u) * silu(gate)
//
// The channels of S do not depend on each other, so a workgroup takes CHANNELS of them, and keeps
// them in registers for the whole sequence. A thread holds one channel, for one of SLICES slices of B.
// No row waits for another thread, so a barrier is needed only between blocks of rows. Those pass
// through workgroup memory, and are prefetched one block ahead.
//
// In a slot, S follows the convolution's history, as [workgroup][quad][thread].

#include slots

// From causal_convolution.wgsl.
@group(0) @binding(auto) var<storage> convolved: array<vec4<f32>>;
@group(0) @binding(auto) var<storage> gates: array<f32>;
@group(0) @binding(auto) var<storage> time_steps: array<f32>;
@group(0) @binding(auto) var<storage> time_step_biases: array<f32>;
@group(0) @binding(auto) var<storage> decay_rates: array<f32>;
@group(0) @binding(auto) var<storage> skips: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;

const CHANNELS = THREADS / SLICES;
// Each thread finishes one channel of one row of a block.
const BLOCK_ROWS = SLICES;
const WIDTH = HEADS * DIM;
// The quads of a B, or of a C.
const QUADS = SLICES * SLICE_QUADS;
const ROW_QUADS = WIDTH / 4u + 2u * GROUPS * QUADS;

// For each row of the block: its B and C, each channel's `step * u` and decay, and each thread's
// part of S C.
var<workgroup> vectors: array<vec4<f32>, BLOCK_ROWS * 2u * QUADS>;
var<workgroup> factors: array<vec2<f32>, THREADS>;
var<workgroup> partial_results: array<f32, BLOCK_ROWS * THREADS>;

// This thread's part of S.
var<private> held: array<vec4<f32>, SLICE_QUADS>;

// What one thread loads of a block.
struct Prefetched {
    vectors: array<vec4<f32>, LOADS>,
    input: f32,
    gate: f32,
    time_step: f32,
}

// Rows past the sequence's end repeat its last.
fn row_at(tile: QueryTile, offset: u32) -> u32 {
    return tile.sequence_first + min(offset, tile.sequence_count - 1u);
}

fn prefetch(tile: QueryTile, channel: u32, start: u32) -> Prefetched {
    var next: Prefetched;
#unroll n LOADS
    let at = n * THREADS + thread;
    let vector = at / QUADS % 2u * GROUPS + channel / (WIDTH / GROUPS);
    let row = row_at(tile, start + at / (2u * QUADS));
    next.vectors[n] = convolved[row * ROW_QUADS + WIDTH / 4u + vector * QUADS + at % QUADS];
#end
    let row = row_at(tile, start + thread / CHANNELS);
    next.input = convolved[row * ROW_QUADS + channel / 4u][channel % 4u];
    next.gate = gates[row * WIDTH + channel];
    next.time_step = time_steps[row * HEADS + channel / DIM];
    return next;
}

fn state_at(channel: u32, quad: u32) -> u32 {
    return 3u * ROW_QUADS + (channel / CHANNELS * SLICE_QUADS + quad) * THREADS + thread;
}

fn store_held(slot: u32, channel: u32) {
#unroll n SLICE_QUADS
    store_state(slot, 0u, state_at(channel, n), held[n]);
#end
}

// Takes one row of the block into this thread's part of S.
fn update_state(row: u32) {
    let own = factors[row * CHANNELS + thread % CHANNELS];
    var products = vec4(0.0);
#unroll n SLICE_QUADS
    let at = row * 2u * QUADS + n * SLICES + thread / CHANNELS;
    held[n] = fma(vec4(own.x), vectors[at], own.y * held[n]);
    products = fma(held[n], vectors[at + QUADS], products);
#end
    partial_results[row * THREADS + thread] = (products.x + products.y) + (products.z + products.w);
}

fn scan(tile: QueryTile, channel: u32) {
#unroll n SLICE_QUADS
    held[n] = load_state(tile, 0u, state_at(channel, n));
#end
    let head = channel / DIM;
    let bias = time_step_biases[head];
    let rate = decay_rates[head];
    let skip = skips[head];
    var next = prefetch(tile, channel, 0u);
    for (var start = 0u; start < tile.sequence_count; start += BLOCK_ROWS) {
#unroll n LOADS
        vectors[n * THREADS + thread] = next.vectors[n];
#end
        let time_step = softplus(next.time_step + bias);
        factors[thread] = vec2(time_step * next.input, exp(rate * time_step));
        var result = skip * next.input;
        let gate = next.gate;
        workgroupBarrier();
        if start + BLOCK_ROWS < tile.sequence_count {
            next = prefetch(tile, channel, start + BLOCK_ROWS);
        }
        let count = min(tile.sequence_count - start, BLOCK_ROWS);
        for (var row = 0u; row < count; row++) {
            update_state(row);
#if DRAFTS
            let slot = row_slot(tile, start + row);
            if slot != NO_SLOT {
                store_held(slot, channel);
            }
#end
        }
        workgroupBarrier();
        let row = thread / CHANNELS;
        if row < count {
#unroll slice SLICES
            result += partial_results[row * THREADS + slice * CHANNELS + thread % CHANNELS];
#end
            output[(tile.sequence_first + start + row) * WIDTH + channel] = gated(gate, result);
        }
    }
    store_held(tile.write_slot, channel);
}

fn run(group: u32) {
    let sequence = group / (WIDTH / CHANNELS);
    var index = batch.query_tiles + sequence;
    if sequence >= batch.decodes {
        let end = end_of_tiles(sequence - batch.decodes);
        if end == 0u {
            return;
        }
        index = end - 1u;
    }
    scan(query_tile_of(index), group % (WIDTH / CHANNELS) * CHANNELS + thread % CHANNELS);
}
