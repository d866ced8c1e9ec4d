// Rounds x * norm weight to fixed point, for a matvec.wgsl that is STAGED. The norm's 1 / RMS is left
// for that kernel's epilogue.
//
// PARTS workgroups share a row, unless it has a norm. A thread takes half a chunk at a time.

#include batch
#include input
#include half_squares
#include fixed_point

@group(0) @binding(auto) var<storage, read_write> all_codes: array<vec4<u32>>;
@group(0) @binding(auto) var<storage, read_write> all_summaries: array<vec2<f32>>;
@group(0) @binding(auto) var<storage, read_write> row_factors: array<f32>;

fn run(group: u32) {
    let row = group / PARTS;
    if row >= row_count() {
        return;
    }
#unroll turn TURNS
    let half = (group % PARTS * TURNS + turn) * THREADS + thread;
    if half < 2u * ALL_CHUNKS {
        var squares = 0.0;
        var quads: array<vec4<f32>, 4>;
#unroll q 4
        let values = input_quad(row, 4u * half + q);
        squares += dot(values, values);
        quads[q] = with_norm_weight(values, 4u * half + q);
#end
        put_squares(half, squares);
        let fixed = to_fixed_point(quads);
        let at = row * 2u * ALL_CHUNKS + half;
        all_codes[2u * at] = fixed.high;
        all_codes[2u * at + 1u] = fixed.low;
        all_summaries[at] = fixed.summary;
    }
#end
    let factor = norm_factor();
    if thread == 0u && group % PARTS == 0u {
        row_factors[row] = factor;
    }
}
