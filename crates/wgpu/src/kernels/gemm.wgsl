// Shared by all GEMM kernels: the epilogue, and the mapping from workgroups to work.
//
// One launch multiplies by up to four weights, each in its own format. A weight's rows are cut
// into bands of BAND_ROWS. A kernel defines `run_band`, which computes one band for one token tile.

#if RESIDUAL
@group(0) @binding(auto) var<storage> residual: array<f32>;
#end
#if COLUMN_SCALES
@group(0) @binding(auto) var<storage> column_scales: array<f32>;
#end
#if SOLE_EXPERT
@group(0) @binding(auto) var<storage, read_write> selected: array<u32>;
#end
#if ADAPTED
@group(0) @binding(auto) var<storage> shrunk: array<u32>;
#end

#each WEIGHT
#include dequantise
#include lora_expand
@group(0) @binding(auto) var<storage, read_write> output$: array<f32>;
#if BIASED
@group(0) @binding(auto) var<storage> bias$: array<f32>;
#end
#if UP_BIASED
@group(0) @binding(auto) var<storage> up_bias: array<f32>;
#end

// The bias of one result: in x for the weight, and in y for a gate's up weight.
//
// Here and in the epilogue, rows past the end read the last row's operands, so that there is no
// branch between the loads of several calls.
fn biases$(expert: u32, row: u32) -> vec2<f32> {
    let at = expert * OUTPUT_WIDTH + FIRST_ROW + min(row, SHARD_ROWS - 1u);
    var biases = vec2(0.0);
#if BIASED
    biases.x = bias$[at];
#end
#if UP_BIASED
    biases.y = up_bias[at];
#end
    return biases;
}

// Applies the gate, the activation or the residual to one result, or turns a sole expert's logit
// into its routing weight. `sums.y` is the up projection of a gate.
fn epilogue$(output_row: u32, row: u32, sums: vec2<f32>) -> f32 {
#if GATED
    return gated(sums.x, sums.y);
#elif ACTIVATED
    return gated(sums.x, 1.0);
#elif RESIDUAL
    let column = FIRST_ROW + min(row, SHARD_ROWS - 1u);
#if COLUMN_SCALES
    let scale = column_scales[column];
#else
    let scale = RESIDUAL_SCALE;
#end
    return residual[output_row * OUTPUT_WIDTH + column] + scale * sums.x;
#elif SOLE_EXPERT
    return ROUTING_SCALE * sigmoid(sums.x);
#else
    return sums.x;
#end
}

fn write$(output_row: u32, row: u32, result: f32) {
    if row < SHARD_ROWS {
        output$[output_row * OUTPUT_WIDTH + FIRST_ROW + row] = result;
#if SOLE_EXPERT
        selected[output_row] = 0u;
#end
    }
}
#end

// `launch.dynamic_count` is the number of token tiles. They vary fastest, so that workgroups which
// read the same weights run together.
//
// In all kernels with cooperative matrices, a `while` that breaks stands for an `if`: naga refuses
// matrix operations under any `if` that it cannot prove uniform.
fn run(group: u32) {
    let band = group / launch.dynamic_count;
    let token_tile = group % launch.dynamic_count;
#each WEIGHT
    while band - FIRST_BAND < BANDS && has_work(token_tile) {
        fill_table$();
        run_band$(band - FIRST_BAND, token_tile);
        break;
    }
#end
}
