// Writes the staged input of the next GEMM, whose rows have NEXT_CHUNKS chunks: x * norm weight, in
// fixed point. The norm's 1 / RMS is left for that GEMM's epilogue.

#include fixed_point

@group(0) @binding(auto) var<storage, read_write> next_staged: array<u32>;
#if NEXT_NORM_QUADS
@group(0) @binding(auto) var<storage> next_norm_weight: array<vec4<f32>>;
#end

// The norm weights of half a chunk. A kernel can load them before it has the values.
fn next_norm_weights(half: u32) -> array<vec4<f32>, 4> {
    var weights: array<vec4<f32>, 4>;
#unroll q 4
#if NEXT_NORM_QUADS
    weights[q] = next_norm_weight[min(4u * half + q, NEXT_NORM_QUADS - 1u)];
#else
    weights[q] = vec4(1.0);
#end
#end
    return weights;
}

fn stage(row: u32, half: u32, values: array<vec4<f32>, 4>, weights: array<vec4<f32>, 4>) {
    var squares = 0.0;
    var quads: array<vec4<f32>, 4>;
#unroll q 4
    squares += sum_of_squares(values[q]);
    quads[q] = values[q] * weights[q];
#end
    let fixed = to_fixed_point(quads);
    let tile = row / STAGED_TOKENS;
    let token = row % STAGED_TOKENS;
    let record = staged_tile_at(tile, NEXT_CHUNKS) + half / 2u * CHUNK_VECTORS + token * RECORD_VECTORS;
#unroll w 4
    next_staged[4u * record + half % 2u * 8u + w] = fixed.high[w];
    next_staged[4u * record + half % 2u * 8u + 4u + w] = fixed.low[w];
#end
#unroll w 2
    next_staged[4u * record + 16u + half % 2u * 2u + w] = bitcast<u32>(fixed.summary[w]);
#end
#if NEXT_NORM_QUADS
    next_staged[staged_squares_at(tile, token, NEXT_CHUNKS) + half] = bitcast<u32>(squares);
#end
}
