// If a kernel STAGES its results for the GEMM after it, that needs no launch of quantise_input.wgsl.
// The results of a workgroup are RESULT_HALVES whole halves of chunks, which change threads here.

#include staging

var<workgroup> held_results: array<f32, 16u * RESULT_HALVES>;

// After a barrier, each half has one thread that calls this.
fn stage_results(held_half: u32, row: u32, half: u32, weights: array<vec4<f32>, 4>) {
    var values: array<vec4<f32>, 4>;
#unroll c 16
    values[c / 4u][c % 4u] = held_results[16u * held_half + c];
#end
    stage(row, half, values, weights);
}
