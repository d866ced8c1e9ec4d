// output = epilogue(x Wᵀ + bias + LoRA delta) in f32, tiled through workgroup memory. It serves
// exact precision, and GPUs without cooperative matrices.
//
// A workgroup takes TILE_ROWS rows of W by as many tokens, one chunk of K at a time, which it has
// prefetched. Its threads form a square of 16 by 16, and each has OWN_SIDE by OWN_SIDE results that
// are 16 apart.

#include matmul

const VECTOR_COLUMNS = 4u;

// [quad][row] and [quad][token ^ quad]. That swizzle avoids bank conflicts among the threads that
// store one token's quads.
var<workgroup> weight_quads: array<vec4<f32>, 8u * TILE_ROWS>;
var<workgroup> input_quads: array<vec4<f32>, 8u * TILE_TOKENS>;

// [token][quad of rows]
var<private> sums: array<vec4<f32>, OWN_SIDE * ROW_QUADS>;

// Where this thread's input rows start, and the quads that it has prefetched from them.
var<private> sources: array<Source, INPUT_LOADS>;
var<private> next_inputs: array<vec4<u32>, INPUT_LOADS>;

fn fetch_inputs(index: u32) {
#unroll n INPUT_LOADS
    next_inputs[n] = packed_vector(sources[n], 8u * index + thread % 8u);
#end
}

fn put_inputs() {
    let quad = thread % 8u;
#unroll n INPUT_LOADS
    let token = (n * THREADS + thread) / 8u;
    input_quads[quad * TILE_TOKENS + (token ^ quad)] = bitcast<vec4<f32>>(next_inputs[n]);
#end
}

// Adds the products of the chunk in workgroup memory, column by column.
fn multiply() {
    for (var quad = 0u; quad < 8u; quad++) {
        // Each has a column's weights for four rows.
        var blocks: array<mat4x4<f32>, ROW_QUADS>;
#unroll b ROW_QUADS
        let at = quad * TILE_ROWS + 64u * b + thread % 16u;
        blocks[b] = transpose(mat4x4(
            weight_quads[at], weight_quads[at + 16u], weight_quads[at + 32u], weight_quads[at + 48u],
        ));
#end
#unroll t OWN_SIDE
        let x = input_quads[quad * TILE_TOKENS + ((thread / 16u) ^ quad) + 16u * t];
#unroll b ROW_QUADS
        let block = blocks[b];
        let half = fma(x.yyyy, block[1], fma(x.xxxx, block[0], sums[t * ROW_QUADS + b]));
        sums[t * ROW_QUADS + b] = fma(x.wwww, block[3], fma(x.zzzz, block[2], half));
#end
#end
    }
}

#each WEIGHT
fn run_band$(band: u32, tile_index: u32) {
    let tile = token_tile_at(tile_index);
    // The first threads dequantise a row each.
    let matrix = thread % TILE_ROWS / BAND_ROWS;
    let row = min(band * BAND_ROWS + thread % BAND_ROWS, TILES * 16u - 1u);
#unroll n INPUT_LOADS
    sources[n] = source_of(tile, (n * THREADS + thread) / 8u);
#end
    fetch_inputs(0u);
    var chunk = fetch$(matrix, tile.expert, row, 0u);
    for (var index = 0u; index < CHUNKS; index++) {
        let next = min(index + 1u, CHUNKS - 1u);
        put_inputs();
        if thread < TILE_ROWS {
            let scales = scales$(chunk, row);
#unroll q 8
            weight_quads[q * TILE_ROWS + thread] = values$(chunk, scales, q);
#end
            chunk = fetch$(matrix, tile.expert, row, next);
        }
        fetch_inputs(next);
        workgroupBarrier();
        multiply();
        workgroupBarrier();
    }

#unroll t OWN_SIDE
    let offset = thread / 16u + 16u * t;
    if offset < tile.count {
        let destination = output_row(tile, offset);
        let factor = vec2(row_factor(tile, offset));
#unroll r OWN_RESULTS
        let result_row = band * BAND_ROWS + thread % 16u + 16u * r;
        let up = (r + OWN_RESULTS) % OWN_SIDE;
        let own = vec2(sums[t * ROW_QUADS + r / 4u][r % 4u], sums[t * ROW_QUADS + up / 4u][up % 4u]);
        let terms = deltas$(destination, result_row, 0u) + biases$(tile.expert, result_row);
        write$(destination, result_row, epilogue$(destination, result_row, fma(own, factor, terms)));
#end
    }
#end
}
#end
