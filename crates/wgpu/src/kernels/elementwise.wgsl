// The ops with one thread per output element:
//   GATE:          activation(first) * up, where `up` is read from column `launch.dynamic_count` on,
//                  and each element of `first` serves GATE_RUN of the output
//   APPLY_SOFTCAP: SOFTCAP * tanh(first / SOFTCAP)
//   ACTIVATE:      activation(first)
//   CLAMP:         first, limited to `lower` and `upper`
//   PERMUTE:       the column of `first` that `order` names
//   AFFINE:        column_scales * first + bias
//   GATHER:        `first` from the start of each row's token on
//   SCATTER:       `patches` for the tokens that are patches, and `first` for the others
//   POOL:          the mean of each output's rows of `first`
//   COMBINE:       Σ routing weight * first[assignment], over a token's TOP_K experts
// With RESIDUAL, the output is residual + RESIDUAL_SCALE * that.

#include batch

@group(0) @binding(auto) var<storage> first: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;
#if GATE
@group(0) @binding(auto) var<storage> up: array<f32>;
#elif COMBINE
@group(0) @binding(auto) var<storage> routing_weights: array<f32>;
#elif CLAMP
@group(0) @binding(auto) var<storage> lower: array<f32>;
@group(0) @binding(auto) var<storage> upper: array<f32>;
#elif PERMUTE
@group(0) @binding(auto) var<storage> order: array<f32>;
#elif AFFINE
@group(0) @binding(auto) var<storage> column_scales: array<f32>;
#elif SCATTER
@group(0) @binding(auto) var<storage> patches: array<f32>;
#end
#if BIASED
@group(0) @binding(auto) var<storage> bias: array<f32>;
#end
#if RESIDUAL
@group(0) @binding(auto) var<storage> residual: array<f32>;
#end

fn run(group: u32) {
    let at = group * THREADS + thread;
    let row = at / COLUMNS;
    let column = at % COLUMNS;
    if row >= row_count() {
        return;
    }
#if GATE
    var result = gated(first[at / GATE_RUN], up[row * UP_COLUMNS + launch.dynamic_count + column]);
#elif APPLY_SOFTCAP
    let finite = (bitcast<u32>(first[at]) & 0x7fffffffu) < 0x7f800000u;
    var result = select(first[at], softcapped(first[at], SOFTCAP), finite);
#elif ACTIVATE
    var result = gated(first[at], 1.0);
#elif CLAMP
    // `clamp` would hide a NaN, which must reach the result.
    var result = select(first[at], lower[0], first[at] < lower[0]);
    result = select(result, upper[0], result > upper[0]);
#elif PERMUTE
    var result = first[row * COLUMNS + min(u32(max(order[column], 0.0)), COLUMNS - 1u)];
#elif AFFINE
    var result = column_scales[column] * first[at];
#elif GATHER
    var result = first[batch_word(batch.row_tokens_at[ROWS] + row) * INPUT_COLUMNS + column];
#elif SCATTER
    var result = 0.0;
    if ADDS || !is_patch(row) {
        result = first[select(row, own_row_of(row), ONLY_TEXT) * COLUMNS + column];
    }
    if is_patch(row) {
        result += patches[own_row_of(row) * COLUMNS + column];
    }
#elif POOL
    let pooled = output_of(row);
    var result = 0.0;
    for (var token = pooled.row; token < pooled.row + pooled.pooled; token++) {
        result += first[token * COLUMNS + column];
    }
    result /= f32(pooled.pooled);
#elif COMBINE
    var result = 0.0;
#unroll slot TOP_K
    let assignment = row * TOP_K + slot;
    result += routing_weights[assignment] * first[assignment * COLUMNS + column];
#end
#else
    var result = first[at];
#end
#if BIASED
    result += bias[column];
#end
#if RESIDUAL
    result = residual[at] + RESIDUAL_SCALE * result;
#end
    output[at] = result;
}
