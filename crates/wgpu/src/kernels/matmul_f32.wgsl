// output = epilogue(x Wᵀ + bias + LoRA delta) in f32, tiled through workgroup memory. It serves
// exact precision, and GPUs without cooperative matrices.
//
// A workgroup takes 64 rows of W by 64 tokens, one chunk of K at a time, and each thread 4 by 4
// results.

#include matmul

const VECTOR_COLUMNS = 4u;

// [quad][row] and [quad][token].
var<workgroup> weight_quads: array<vec4<f32>, 8u * TILE_ROWS>;
var<workgroup> input_quads: array<vec4<f32>, 8u * TILE_TOKENS>;

#each WEIGHT
fn run_band$(band: u32, tile_index: u32) {
    let tile = token_tile_at(tile_index);
    // The first threads dequantise a row each, while the last ones copy inputs.
    let own = thread % TILE_ROWS;
    let row = min(band * BAND_ROWS + own % BAND_ROWS, TILES * 16u - 1u);
    let source = source_of(tile, own);
    let rows = thread % 16u;
    let tokens = thread / 16u;

    // One vector per token, for four rows that are 16 apart.
    var sums: array<vec4<f32>, 4>;
    for (var index = 0u; index < CHUNKS; index++) {
        if thread < TILE_ROWS {
            let chunk = fetch$(own / BAND_ROWS, tile.expert, row, index);
            let scales = scales$(chunk, row);
#unroll q 8
            weight_quads[q * TILE_ROWS + own] = values$(chunk, scales, q);
#end
        } else if thread >= 2u * TILE_ROWS {
            for (var n = 0u; n < 4u; n++) {
                let quad = thread / TILE_ROWS % 2u * 4u + n;
                let values = bitcast<vec4<f32>>(packed_vector(source, 8u * index + quad));
                input_quads[quad * TILE_TOKENS + own] = values;
            }
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {
            let at = quad * TILE_ROWS + rows;
            var block: mat4x4<f32>;
#unroll r 4
            block[r] = weight_quads[at + 16u * r];
#end
#unroll t 4
            sums[t] += input_quads[quad * TILE_TOKENS + tokens + 16u * t] * block;
#end
        }
        workgroupBarrier();
    }

#unroll t 4
    let offset = tokens + 16u * t;
    if offset < tile.count {
        let destination = output_row(tile, offset);
        let factor = vec2(row_factor(tile, offset));
        for (var r = 0u; r < 4u / MATRICES; r++) {
            let result_row = band * BAND_ROWS + rows + 16u * r;
            let terms = deltas$(destination, result_row, 0u) + biases$(tile.expert, result_row);
            let pair = fma(vec2(sums[t][r], sums[t][r % 2u + 2u]), factor, terms);
            write$(destination, result_row, epilogue$(destination, result_row, pair));
        }
    }
#end
}
#end
