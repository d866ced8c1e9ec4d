// Shared by the kernels of Gated DeltaNet: the recurrent state, the convolution and the gates.
//
// A value head's part of a slot holds S as [key quad][value column], so that threads with
// neighbouring columns load neighbouring quads. The convolution's history follows, as [row][quad]:
// the last three rows of the head's query, key and value, oldest first.

#include slots

const QUADS = DIM / 4u;
const QKV_HEADS = 2u * KEY_HEADS + VALUE_HEADS;
// A value head's query, key and value.
const OWN_QUADS = 3u * QUADS;
const HISTORY_AT = QUADS * DIM;

@group(0) @binding(auto) var<storage> qkv: array<vec4<f32>>;
// A column holds the four taps of one channel.
@group(0) @binding(auto) var<storage> convolution: array<mat4x4<f32>>;
@group(0) @binding(auto) var<storage> betas: array<f32>;
@group(0) @binding(auto) var<storage> alphas: array<f32>;
@group(0) @binding(auto) var<storage> decay_rates: array<f32>;
@group(0) @binding(auto) var<storage> decay_biases: array<f32>;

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

// A row's alpha and beta.
fn gate_inputs(row: u32, head: u32) -> vec2<f32> {
    return vec2(alphas[row * VALUE_HEADS + head], betas[row * VALUE_HEADS + head]);
}

// From those, the decay of the state and the strength of the update.
fn decay_and_strength(inputs: vec2<f32>, head: u32) -> vec2<f32> {
    let decay = exp(decay_rates[head] * softplus(inputs.x + decay_biases[head]));
    return vec2(decay, sigmoid(inputs.y));
}
