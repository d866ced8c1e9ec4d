// output = epilogue(x Wᵀ + bias + LoRA delta) in f32, tiled through workgroup memory. It serves
// exact precision, and GPUs without cooperative matrices.
//
// A workgroup takes TILE_ROWS rows of W by as many tokens, half a chunk of K at a time, which it has
// prefetched. The halves alternate between two buffers, so one is filled while the other is still
// read. The threads form a square of 16 by 16, and each has OWN_SIDE by OWN_SIDE results that are 16
// apart.

#include matmul

const VECTOR_COLUMNS = 4u;

// A vector holds one column of four tokens, or of four rows, that are 16 apart. A thread so gets all
// that it needs of a column in few loads.
const LINE = TILE_TOKENS / 4u;
// Two vectors of padding after every four columns avoid bank conflicts among the stores.
const QUAD_STRIDE = 4u * LINE + 2u;

// [buffer][column][row] and [buffer][column][token]
var<workgroup> weight_values: array<f32, 32u * TILE_ROWS>;
var<workgroup> input_vectors: array<vec4<f32>, 8u * QUAD_STRIDE>;

// [token][row]
var<private> sums: array<array<f32, OWN_SIDE>, OWN_SIDE>;

// Where this thread's four input rows start, and the quads that it has prefetched from them.
var<private> sources: array<Source, 4>;
var<private> next_inputs: array<vec4<u32>, 4>;

// This thread's first row and first token. Neighbours lie in Z order, so that their loads from
// workgroup memory have few distinct addresses.
fn corner() -> vec2<u32> {
    let shifted = vec4(thread) >> vec4(1u, 2u, 3u, 4u);
    return vec2(
        (thread & 1u) | (shifted.x & 6u) | (shifted.y & 8u),
        (shifted.x & 1u) | (shifted.z & 2u) | (shifted.w & 12u),
    );
}

// The last threads load the inputs, since the first dequantise.
fn loads_inputs() -> bool {
    return thread >= THREADS - TILE_TOKENS;
}

// The first of the four rows or tokens in a line's vector.
fn first_in(vector: u32) -> u32 {
    return vector / 16u * 64u + vector % 16u;
}

fn fetch_inputs(half: u32) {
#unroll n 4
    next_inputs[n] = packed_vector(sources[n], 4u * half + thread % 4u);
#end
}

fn put_inputs(buffer: u32) {
    let start = (4u * buffer + thread % 4u) * QUAD_STRIDE + thread / 4u % LINE;
#unroll c 4
    let column = vec4(next_inputs[0][c], next_inputs[1][c], next_inputs[2][c], next_inputs[3][c]);
    input_vectors[start + c * LINE] = bitcast<vec4<f32>>(column);
#end
}

// Adds the products of one buffer, column by column.
fn multiply(buffer: u32) {
    let own = corner();
#unroll c 16
    var weights: array<f32, OWN_SIDE>;
#unroll r OWN_SIDE
    weights[r] = weight_values[(16u * buffer + c) * TILE_ROWS + r / 4u * 64u + 4u * own.x + r % 4u];
#end
    var inputs: array<vec4<f32>, OWN_VECTORS>;
#unroll v OWN_VECTORS
    inputs[v] = input_vectors[(4u * buffer + c / 4u) * QUAD_STRIDE + c % 4u * LINE + 16u * v + own.y];
#end
#unroll r OWN_SIDE
#unroll n OWN_SIDE
    // Going back and forth lets every product reuse a register of the one before it.
    let t = select(n, OWN_SIDE - 1u - n, r % 2u == 1u);
    sums[t][r] = fma(inputs[t / 4u][t % 4u], weights[r], sums[t][r]);
#end
#end
#end
}

#each WEIGHT
// Dequantises the first or the second half of a chunk, into the buffer of that number.
fn put_weights$(chunk: Chunk$, row: u32, buffer: u32) {
    let scales = scales$(chunk, row);
#unroll h 2
    if buffer == h {
#unroll q 4
        let values = values$(chunk, scales, 4u * h + q);
#unroll c 4
        weight_values[(16u * h + 4u * q + c) * TILE_ROWS + thread] = values[c];
#end
#end
    }
#end
}

fn run_band$(band: u32, tile_index: u32) {
    let tile = token_tile_at(tile_index);
    let line = first_in(thread / 4u % LINE) + thread % 4u * 16u;
    let matrix = line / BAND_ROWS;
    let row = min(band * BAND_ROWS + line % BAND_ROWS, TILES * 16u - 1u);
#unroll n 4
    sources[n] = source_of(tile, first_in(thread / 4u % LINE) + 16u * n);
#end
    fetch_inputs(0u);
    var chunk = fetch$(matrix, tile.expert, row, 0u);
    for (var half = 0u; half < 2u * CHUNKS; half++) {
        let next = min(half + 1u, 2u * CHUNKS - 1u);
        if loads_inputs() {
            put_inputs(half % 2u);
        }
        if thread < TILE_ROWS {
            put_weights$(chunk, row, half % 2u);
            // A chunk is loaded for each of its halves. In a further branch, the load is waited for.
            chunk = fetch$(matrix, tile.expert, row, next / 2u);
        }
        if loads_inputs() {
            fetch_inputs(next);
        }
        workgroupBarrier();
        multiply(half % 2u);
    }

#unroll t OWN_SIDE
    let offset = corner().y + 16u * t;
    if offset < tile.count {
        let destination = output_row(tile, offset);
        let factor = vec2(row_factor(tile, offset));
        // All loads come before the first store, so that their latencies overlap.
        var results: array<f32, OWN_RESULTS>;
#unroll r OWN_RESULTS
        let result_row = band * BAND_ROWS + corner().x + 16u * r;
        let own = vec2(sums[t][r], sums[t][(r + OWN_RESULTS) % OWN_SIDE]);
        let terms = deltas$(destination, result_row, 0u) + biases$(tile.expert, result_row);
        results[r] = epilogue$(result_row, fma(own, factor, terms), base$(destination, result_row));
#end
#unroll r OWN_RESULTS
        write$(destination, band * BAND_ROWS + corner().x + 16u * r, results[r]);
#end
    }
#end
}
#end
