// What all matrix products share. One launch has up to three parts, each a weight of its own
// format. Their rows are cut into bands, and a kernel's `part` runs one band for one job.

#if RESIDUAL
@group(0) @binding(auto) var<storage> base: array<f32>;
#end
#if ADAPTED
@group(0) @binding(auto) var<storage> amounts: array<u32>;
#end

#each PART
#include weights
#include expand
@group(0) @binding(auto) var<storage, read_write> output$: array<f32>;
#if BIASED
@group(0) @binding(auto) var<storage> bias$: array<f32>;
#end
#if UP_BIASED
@group(0) @binding(auto) var<storage> up_bias: array<f32>;
#end

// One result from its sums, of which the second only counts in a gated product. A row past the
// end reads what the last one does, so that no branch stands between the loads of several.
fn finish$(output_row: u32, row: u32, sums: vec2<f32>) -> f32 {
    let column = FIRST_ROW + min(row, PIECE_ROWS - 1u);
    var result = sums.x;
#if BIASED
    result += bias$[column];
#end
#if UP_BIASED
    result = activation(result) * (sums.y + up_bias[column]);
#elif GATED
    result = activation(result) * sums.y;
#elif RESIDUAL
    result = base[output_row * OUTPUT_WIDTH + column] + RESIDUAL_SCALE * result;
#end
    return result;
}

fn write$(output_row: u32, row: u32, result: f32) {
    if row < PIECE_ROWS {
        output$[output_row * OUTPUT_WIDTH + FIRST_ROW + row] = result;
    }
}
#end

// Jobs are the fan, so that workgroups which read the same weights run together.
//
// Here and in matmul.wgsl, a `while` that breaks is an `if`: naga refuses cooperative matrices
// under any condition that it cannot prove to be uniform.
fn run(group: u32) {
    let band = group / launch.fan;
    let job = group % launch.fan;
#each PART
    while band - FIRST_BAND < BANDS && has_work(job) {
        fill_table$();
        part$(band - FIRST_BAND, job);
        break;
    }
#end
}
