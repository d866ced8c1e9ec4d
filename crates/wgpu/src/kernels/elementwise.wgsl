// The ops with one thread per output element:
//   GATE:          activation(first) * up, where `up` is read from column `launch.dynamic_count` on
//   APPLY_SOFTCAP: SOFTCAP * tanh(first / SOFTCAP)
//   SELECT:        the rows of `first` that the step needs logits for
//   COMBINE:       Σ routing weight * first[assignment], over a token's TOP_K experts
// With RESIDUAL, the output is residual + RESIDUAL_SCALE * that.

#include batch

@group(0) @binding(auto) var<storage> first: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;
#if GATE
@group(0) @binding(auto) var<storage> up: array<f32>;
#elif COMBINE
@group(0) @binding(auto) var<storage> routing_weights: array<f32>;
#end
#if RESIDUAL
@group(0) @binding(auto) var<storage> residual: array<f32>;
#end

fn run(group: u32) {
    let at = group * THREADS + thread;
    let row = at / COLUMNS;
    if row >= batch.rows[ROWS] {
        return;
    }
#if GATE
    var result = gated(first[at], up[row * UP_COLUMNS + launch.dynamic_count + at % COLUMNS]);
#elif APPLY_SOFTCAP
    let finite = (bitcast<u32>(first[at]) & 0x7fffffffu) < 0x7f800000u;
    var result = select(first[at], softcapped(first[at], SOFTCAP), finite);
#elif SELECT
    var result = first[output_of(row).row * COLUMNS + at % COLUMNS];
#elif COMBINE
    var result = 0.0;
#unroll slot TOP_K
    let assignment = row * TOP_K + slot;
    result += routing_weights[assignment] * first[assignment * COLUMNS + at % COLUMNS];
#end
#else
    var result = first[at];
#end
#if RESIDUAL
    result = residual[at] + RESIDUAL_SCALE * result;
#end
    output[at] = result;
}
