// A product in f32 with nothing but workgroup memory: for exact precision, and for adapters without
// cooperative matrices. A workgroup takes 64 rows by 64 tokens, one chunk at a time, and each of
// its threads takes 4 by 4.

#include jobs

const VECTOR_COLUMNS = 4u;

// By quad, then by row or token.
var<workgroup> weight_quads: array<vec4<f32>, 8u * TILE_ROWS>;
var<workgroup> input_quads: array<vec4<f32>, 8u * TILE_TOKENS>;

#each PART
fn part$(band: u32, job_index: u32) {
    let job = job_at(job_index);
    // The first threads decode a row each, while the others copy inputs.
    let own = thread % TILE_ROWS;
    let row = min(band * BAND_ROWS + own % BAND_ROWS, TILES * 16u - 1u);
    let source = source_of(job, own);
    let rows = thread % 16u;
    let tokens = thread / 16u;

    // By token, for rows 16 apart.
    var sums: array<vec4<f32>, 4>;
    for (var index = 0u; index < CHUNKS; index++) {
        if thread < TILE_ROWS {
            let chunk = fetch$(own / BAND_ROWS, job.expert, row, index);
            let scales = scales$(chunk, row);
#unroll q 8
            weight_quads[q * TILE_ROWS + own] = values$(chunk, scales, q);
#end
        } else if thread >= 2u * TILE_ROWS {
            for (var n = 0u; n < 4u; n++) {
                let quad = thread / TILE_ROWS % 2u * 4u + n;
                let values = bitcast<vec4<f32>>(staged_vector(source, 8u * index + quad));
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
    let place = tokens + 16u * t;
    if place < job.count {
        let destination = output_row(job, place);
        let results = sums[t] * row_factor(job, place);
        for (var r = 0u; r < 4u / MATRICES; r++) {
            let result_row = band * BAND_ROWS + rows + 16u * r;
            let pair = vec2(results[r], results[r % 2u + 2u]) + terms$(destination, result_row, 0u);
            write$(destination, result_row, finish$(destination, result_row, pair));
        }
    }
#end
}
#end
