// The same product as matvec.wgsl, to the bit, for a dense GEMM whose input is already in fixed
// point: see staged_layout.wgsl. It serves several tokens, and very long rows.
//
// A workgroup takes OWN_ROWS tiles of W and one token tile. Its SLICES slices of sixteen threads
// divide K, and a thread has one row of each tile, which share its loads of the input. In each
// round a slice multiplies IN_FLIGHT chunks while it prefetches the next. Their input passes through
// the slice's own part of workgroup memory, so a slice that lies in one subgroup waits for no other.

#include batch
#include gemm
#include staged_layout
#include matvec_sums
#if STAGES
#include stage_results
#end

@group(0) @binding(auto) var<storage> staged: array<vec4<u32>>;

// The input of one slice for one round.
const ROUND_VECTORS = IN_FLIGHT * TOKENS * RECORD_VECTORS;
// Four tokens' sums make a vector, and each of those sums is one thread's result.
const RESULTS = 64u * OWN_ROWS * TOKEN_QUADS;

// This holds the rounds' inputs, and then [stream][token quad][thread] sums.
var<workgroup> scratch: array<vec4<u32>, SCRATCH_VECTORS>;

#if NORMED
// [token][lane]
var<workgroup> lane_squares: array<f32, 16u * TOKENS>;
#end

var<private> next_inputs: array<vec4<u32>, INPUT_LOADS>;

// A row of the output. Tokens past the end repeat the last.
fn row_of(tile: u32, token: u32) -> u32 {
    return min(tile * TOKENS + token, row_count() - 1u);
}

// Subgroups are runs of consecutive threads.
fn slice_barrier() {
#if IN_ONE_SUBGROUP
    subgroupBarrier();
#else
    workgroupBarrier();
#end
}

// Where this slice's inputs start in `scratch`. An odd stride avoids bank conflicts.
fn own_inputs() -> u32 {
    return thread / 16u * (ROUND_VECTORS | 1u);
}

fn held_codes(token: u32, stream: u32, index: u32, vector: u32) -> vec4<u32> {
    return scratch[own_inputs() + (index * TOKENS + token) * RECORD_VECTORS + vector];
}

fn held_summaries(token: u32, stream: u32, index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(held_codes(token, stream, index, RECORD_VECTORS - 1u));
}

// Which of a round's vectors a thread loads. Spare threads repeat the last.
fn vector_of_load(load: u32) -> u32 {
    return min(16u * load + thread % 16u, ROUND_VECTORS - 1u);
}

fn fetch_inputs(tile: u32, first_chunk: u32) {
#unroll n INPUT_LOADS
    let vector = vector_of_load(n);
    let chunk = known_chunk(first_chunk + vector / (TOKENS * RECORD_VECTORS) * LANES);
    let at = chunk * CHUNK_VECTORS + vector % (TOKENS * RECORD_VECTORS);
    next_inputs[n] = staged[staged_tile_at(tile, ALL_CHUNKS) + at];
#end
}

// The token of one of a workgroup's results, and its row in the band.
fn place_of(result: u32) -> vec2<u32> {
    let quad = result / 64u;
    return vec2(quad % TOKEN_QUADS * 4u + result % 4u, quad / TOKEN_QUADS * 16u + result / 4u % 16u);
}

// These two add up a token's squares in the order of half_squares.wgsl, with a barrier between them.
fn put_squares(tile: u32) {
#if NORMED
    if thread < 16u * TOKENS {
        let start = staged_squares_at(tile, thread / 16u, ALL_CHUNKS) + thread % 16u;
        var sum = 0.0;
#unroll turn SQUARE_TURNS
        if 16u * turn + thread % 16u < 2u * ALL_CHUNKS {
            sum += bitcast<f32>(staged[start / 4u + 4u * turn][start % 4u]);
        }
#end
        lane_squares[thread] = sum;
    }
#end
}

fn norm_factor(token: u32) -> f32 {
#if NORMED
    var total = 0.0;
#unroll lane 16
    total += lane_squares[16u * token + lane];
#end
    return inverseSqrt(total / f32(COLUMNS) + EPSILON);
#else
    return 1.0;
#end
}

fn put_sums() {
#unroll s STREAMS
#unroll q TOKEN_QUADS
    var quad: vec4<f32>;
#unroll c 4
    quad[c] = earlier_sums[min(4u * q + c, TOKENS - 1u) * STREAMS + s];
#end
    scratch[(s * TOKEN_QUADS + q) * THREADS + thread] = bitcast<vec4<u32>>(quad);
#end
#end
}

// What one slice has added up for a result.
fn partial_sum(place: vec2<u32>, matrix: u32, slice: u32) -> f32 {
    let quad = (place.y / 16u * MATRICES + matrix) * TOKEN_QUADS + place.x / 4u;
    return bitcast<f32>(scratch[quad * THREADS + 16u * slice + place.y % 16u][place.x % 4u]);
}

#each WEIGHT
#include matvec_products

fn fetch_round$(row: u32, first_chunk: u32) -> array<array<Chunk$, STREAMS>, IN_FLIGHT> {
    var chunks: array<array<Chunk$, STREAMS>, IN_FLIGHT>;
#unroll c IN_FLIGHT
#unroll s STREAMS
    chunks[c][s] = fetch$(s % MATRICES, 0u, stream_row$(row, s), known_chunk(first_chunk + c * LANES));
#end
#end
    return chunks;
}

// Starts a thread's sums from its lane of the LoRA deltas.
fn start_sums$(tile: u32, row: u32, lane: u32) {
#unroll t TOKENS
#unroll r OWN_ROWS
    let deltas = deltas$(row_of(tile, t), stream_row$(row, r * MATRICES), lane);
#unroll m MATRICES
    sums[t * STREAMS + r * MATRICES + m] = deltas[m];
#end
#end
#end
}

// Multiplies the tiles from this row on, which leaves each thread's share in `earlier_sums`.
fn multiply$(first_row: u32, tile: u32) {
    let slice = thread / 16u;
    let row = first_row + thread % 16u;
    let lane = slice % LANES;
    let start = slice / LANES * PART_CHUNKS;
    fetch_inputs(tile, start + lane);
    var chunks = fetch_round$(row, start + lane);
#if ADAPTED
    if slice < LANES {
        start_sums$(tile, row, lane);
    }
#end
    for (var first = 0u; first < SPAN; first += ROUND) {
#unroll n INPUT_LOADS
        scratch[own_inputs() + vector_of_load(n)] = next_inputs[n];
#end
        var current = chunks;
        slice_barrier();
        // The branch keeps a compiler from moving these loads down to where they are needed.
        if first + ROUND < SPAN {
            fetch_inputs(tile, start + lane + first + ROUND);
            chunks = fetch_round$(row, start + lane + first + ROUND);
        }
#unroll c IN_FLIGHT
        end_part_before(first, c);
        if is_own_chunk(start, first + lane + c * LANES) {
            accumulate$(current[c], row, tile, c);
        }
#end
        slice_barrier();
    }
    end_part();
}
#end

// `launch.dynamic_count` is the number of token tiles. As little code as possible is repeated for each
// weight, since long kernels slow a step down.
fn run(group: u32) {
    let band = group / launch.dynamic_count;
    let tile = group % launch.dynamic_count;
    if SPARE_ROWS && tile * TOKENS >= row_count() {
        return;
    }
    var bases: array<f32, RESULT_TURNS>;
#each WEIGHT
    if WEIGHT == 1u || band - FIRST_BAND < BANDS {
        fill_table$();
        multiply$((band - FIRST_BAND) * BAND_ROWS, tile);
        // This and the next loads are in flight while the sums change threads.
        if thread < RESULTS {
#unroll turn RESULT_TURNS
            let place = place_of(turn * THREADS + thread);
            bases[turn] = base$(row_of(tile, place.x), (band - FIRST_BAND) * BAND_ROWS + place.y);
#end
        }
    }
#end
#if STAGES
    let half = band * OWN_ROWS + thread % OWN_ROWS;
    let staged_row = tile * TOKENS + thread / OWN_ROWS;
    let is_staging = thread < RESULT_HALVES && staged_row < row_count() && half < 2u * NEXT_CHUNKS;
    var norm_weights: array<vec4<f32>, 4>;
    if is_staging {
        norm_weights = next_norm_weights(half);
    }
#end
    put_squares(tile);
    workgroupBarrier();
    put_sums();
    workgroupBarrier();

    for (var turn = 0u; turn < RESULT_TURNS; turn++) {
        let place = place_of(turn * THREADS + thread);
        if place.x < TOKENS && place.y < BAND_ROWS && tile * TOKENS + place.x < row_count() {
            let totals = totals_of(place);
            let factor = vec2(norm_factor(place.x));
#each WEIGHT
            if WEIGHT == 1u || band - FIRST_BAND < BANDS {
                let row = (band - FIRST_BAND) * BAND_ROWS + place.y;
                let result = epilogue$(row, fma(totals, factor, biases$(0u, row)), bases[turn]);
                write$(tile * TOKENS + place.x, row, result);
#if STAGES
                held_results[place.x * BAND_ROWS + place.y] = result;
#end
            }
#end
        }
    }
#if STAGES
    workgroupBarrier();
    if is_staging {
        stage_results(thread, staged_row, half, norm_weights);
    }
#end
}
