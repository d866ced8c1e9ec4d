// Shared by the kernels of Gated DeltaNet: the recurrent state, the convolution and the gates.
//
// A value head's part of a slot holds S as [key quad][value column], so that threads with
// neighbouring columns load neighbouring quads. The convolution's history follows, as [row][quad]:
// the last three rows of the head's query, key and value, oldest first.

#include batch

const QUADS = DIM / 4u;
const QKV_HEADS = 2u * KEY_HEADS + VALUE_HEADS;
// A value head's query, key and value.
const OWN_QUADS = 3u * QUADS;
const HISTORY_AT = QUADS * DIM;
const HEAD_QUADS = HISTORY_AT + 3u * OWN_QUADS;

// A state that is larger than a binding lies in several, with SHARD_HEADS heads in each.
#each SHARD
@group(0) @binding(auto) var<storage, read_write> state$: array<vec4<f32>>;
#end
@group(0) @binding(auto) var<storage> qkv: array<vec4<f32>>;
// A column holds the four taps of one channel.
@group(0) @binding(auto) var<storage> convolution: array<mat4x4<f32>>;
@group(0) @binding(auto) var<storage> betas: array<f32>;
@group(0) @binding(auto) var<storage> alphas: array<f32>;
@group(0) @binding(auto) var<storage> decay_rates: array<f32>;
@group(0) @binding(auto) var<storage> decay_biases: array<f32>;

// One quad of a head's state before the step. At position 0 it is zero, whatever the slot holds.
fn load_state(tile: QueryTile, head: u32, at: u32) -> vec4<f32> {
    let is_fresh = tile.position == tile.first - tile.sequence_first;
    let index = select(tile.read_slot, tile.write_slot, is_fresh) * VALUE_HEADS + head;
    var quad: vec4<f32>;
#each SHARD
    if SHARD == 1u || index / SHARD_HEADS == $u {
        quad = state$[(index - $u * SHARD_HEADS) * HEAD_QUADS + at];
    }
#end
    return select(quad, vec4(0.0), is_fresh);
}

// The slot that receives the state after a row that is not its sequence's last, or NO_SLOT.
fn row_slot(tile: QueryTile, offset: u32) -> u32 {
    let slot = batch_word(tile.row_slots_at + min(offset, ROW_SLOTS - 1u));
    return select(NO_SLOT, slot, offset < ROW_SLOTS);
}

fn store_state(slot: u32, head: u32, at: u32, quad: vec4<f32>) {
    let index = slot * VALUE_HEADS + head;
#each SHARD
    if SHARD == 1u || index / SHARD_HEADS == $u {
        state$[(index - $u * SHARD_HEADS) * HEAD_QUADS + at] = quad;
    }
#end
}

// Where one of a value head's OWN_QUADS is in a row of `qkv`.
fn channel_quad(head: u32, own: u32) -> u32 {
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, TILED);
    let part = own / QUADS;
    return (part * KEY_HEADS + select(key_head, head, part == 2u)) * QUADS + own % QUADS;
}

// One of a value head's OWN_QUADS in row `row` of the sequence, where rows 0 to 2 are the history
// and the step's own rows follow.
fn convolution_input(tile: QueryTile, head: u32, own: u32, row: u32) -> vec4<f32> {
    if row < 3u {
        return load_state(tile, head, HISTORY_AT + row * OWN_QUADS + own);
    }
    return qkv[(tile.sequence_first + row - 3u) * QKV_HEADS * QUADS + channel_quad(head, own)];
}

// silu(convolution) of four channels. The columns of `window` are their last four rows.
fn convolve(filters: mat4x4<f32>, window: mat4x4<f32>) -> vec4<f32> {
    let taps = transpose(filters);
    let sums =
        taps[0] * window[0] + taps[1] * window[1] + taps[2] * window[2] + taps[3] * window[3];
    return sums * sigmoids(sums);
}

fn l2_factor(squares: f32) -> f32 {
    return inverseSqrt(squares + L2_EPSILON);
}

// `log` has an absolute error near 1, which a large decay rate would magnify, so small terms take
// the series of log(1 + x).
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * (0.25 - small * 0.2))));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.05);
}

// A row's alpha and beta.
fn gate_inputs(row: u32, head: u32) -> vec2<f32> {
    return vec2(alphas[row * VALUE_HEADS + head], betas[row * VALUE_HEADS + head]);
}

// From those, the decay of the state and the strength of the update.
fn decay_and_strength(inputs: vec2<f32>, head: u32) -> vec2<f32> {
    let decay = exp(decay_rates[head] * softplus(inputs.x + decay_biases[head]));
    return vec2(decay, sigmoid(inputs.y));
}
