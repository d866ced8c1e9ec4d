// The ops that take one thread an element: gate, add, softcap, select, and the mix of experts.

#include batch

@group(0) @binding(auto) var<storage> first: array<f32>;
@group(0) @binding(auto) var<storage, read_write> output: array<f32>;
#if GATE
@group(0) @binding(auto) var<storage> up: array<f32>;
#elif MIX
@group(0) @binding(auto) var<storage> shares: array<f32>;
#end
#if RESIDUAL
@group(0) @binding(auto) var<storage> base: array<f32>;
#end

fn run(group: u32) {
    let at = group * THREADS + thread;
    let row = at / COLUMNS;
    if row >= batch.rows[ROWS] {
        return;
    }
#if GATE
    var result = activation(first[at]) * up[at];
#elif CAPS
    let finite = (bitcast<u32>(first[at]) & 0x7fffffffu) < 0x7f800000u;
    var result = select(first[at], softcapped(first[at], SOFTCAP), finite);
#elif SELECT
    var result = first[output_of(row).row * COLUMNS + at % COLUMNS];
#elif MIX
    var result = 0.0;
#unroll slot TOP_K
    let pair = row * TOP_K + slot;
    result += shares[pair] * first[pair * COLUMNS + at % COLUMNS];
#end
#else
    var result = first[at];
#end
#if RESIDUAL
    result = base[at] + RESIDUAL_SCALE * result;
#end
    output[at] = result;
}
