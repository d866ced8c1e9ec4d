// Shared by all GEMM kernels: their weights, and the epilogue.
//
// One launch multiplies by up to four weights, each in its own format. A weight's rows are cut
// into BANDS bands of BAND_ROWS, which the launch numbers from FIRST_BAND on.

// The results of RUN consecutive rows of W, and a pair of those: for the weight, and for a gate's up
// weight.
#if IN_QUADS
const RUN = 4u;
alias Results = vec4<f32>;
alias Pair = mat2x4<f32>;

fn gated_results(gate: Results, up: Results) -> Results {
    return vec4(gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w));
}
#else
const RUN = 1u;
alias Results = f32;
alias Pair = vec2<f32>;

fn gated_results(gate: Results, up: Results) -> Results {
    return gated(gate, up);
}
#end

#if RESIDUAL
@group(0) @binding(auto) var<storage> residual: array<Results>;
#end
#if COLUMN_SCALES
@group(0) @binding(auto) var<storage> column_scales: array<Results>;
#end
#if SOLE_EXPERT
@group(0) @binding(auto) var<storage, read_write> selected: array<u32>;
#end
#if ADAPTED
@group(0) @binding(auto) var<storage> shrunk: array<vec4<u32>>;
#end

#each WEIGHT
#include dequantise
#include lora_expand
@group(0) @binding(auto) var<storage, read_write> output$: array<Results>;
#if BIASED
@group(0) @binding(auto) var<storage> bias$: array<Results>;
#end
#if UP_BIASED
@group(0) @binding(auto) var<storage> up_bias: array<Results>;
#end

// Where the results from a row of W on lie, in one line of a buffer that is as wide as the output.
// Rows past the end repeat the last, so that there is no branch between several loads.
fn results_at$(line: u32, row: u32) -> u32 {
    return line * (OUTPUT_WIDTH / RUN) + (FIRST_ROW + min(row, SHARD_ROWS - RUN)) / RUN;
}

fn biases$(expert: u32, row: u32) -> Pair {
    var biases = Pair();
#if BIASED
    biases[0] = bias$[results_at$(expert, row)];
#end
#if UP_BIASED
    biases[1] = up_bias[results_at$(expert, row)];
#end
    return biases;
}

// What a residual adds. A kernel can load it long before it has the sums.
fn base$(output_row: u32, row: u32) -> Results {
#if RESIDUAL
    return residual[results_at$(output_row, row)];
#else
    return Results();
#end
}

// Applies the gate, the activation or the residual, or turns a sole expert's logit into its routing
// weight.
fn epilogue$(row: u32, sums: Pair, base: Results) -> Results {
#if GATED
    return gated_results(sums[0], sums[1]);
#elif ACTIVATED
    return gated_results(sums[0], Results(1.0));
#elif COLUMN_SCALES
    return fma(column_scales[results_at$(0u, row)], sums[0], base);
#elif RESIDUAL
    return fma(Results(RESIDUAL_SCALE), sums[0], base);
#elif SOLE_EXPERT
    return ROUTING_SCALE * sigmoid(sums[0]);
#else
    return sums[0];
#end
}

fn write$(output_row: u32, row: u32, results: Results) {
    if row < SHARD_ROWS {
        output$[results_at$(output_row, row)] = results;
#if SOLE_EXPERT
        selected[output_row] = 0u;
#end
    }
}
#end
