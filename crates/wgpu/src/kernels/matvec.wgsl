// output = epilogue(norm(x) Wᵀ + bias + LoRA delta) for a few rows of x: the memory-bound GEMM of
// decoding.
//
// A workgroup takes one band of W's rows and one token tile. Sixteen consecutive threads take the
// sixteen rows of a weight tile, so their loads coalesce, and SLICES such groups divide
// K. A thread loads IN_FLIGHT chunks in each round, and the first loads start before the input is
// read. If it has the registers, it PREFETCHES a round while it multiplies the one before.
// matvec_sums.wgsl gives the order of the sums.
//
// With FIXED_POINT it uses packed dot products: see fixed_point.wgsl. Each workgroup first rounds
// the whole input for itself. That takes too much time and workgroup memory for many tokens or long
// rows, which go to matvec_staged.wgsl. Without FIXED_POINT, a workgroup that has the room
// HOLDS_FLOATS: it keeps a copy of its input, times the norm weight.
//
// A token tile is up to TOKENS tokens, or one assignment of a token to an expert. With COMBINES
// (the experts' down projection) it is one token, whose experts' rows are concatenated along K in
// SLOTS, so that a single sum combines them. With BY_HEAD it is one of a token's TOP_K heads.

#include batch
#include input
#include half_squares
#include gemm
#include run_bands
#include matvec_sums

#if BY_HEAD
#elif ROUTED
@group(0) @binding(auto) var<storage> experts: array<u32>;
#end
#if COMBINES
@group(0) @binding(auto) var<storage> routing_weights: array<f32>;
#end

const SLOT_CHUNKS = ALL_CHUNKS / SLOTS;

// [token][matrix][slice][row]
var<workgroup> partial_sums: array<f32, TOKENS * MATRICES * THREADS>;

fn partial_sum(place: vec2<u32>, matrix: u32, slice: u32) -> f32 {
    return partial_sums[(place.x * MATRICES + matrix) * THREADS + slice * BAND_ROWS + place.y];
}

fn has_work(tile: u32) -> bool {
    return !SPARE_ROWS || tile * TOKENS * SLOTS < row_count() * TOP_K;
}

fn expert_of(tile: u32, slot: u32) -> u32 {
#if BY_HEAD
    return tile % TOP_K;
#elif ROUTED
    return experts[tile * SLOTS + slot];
#else
    return 0u;
#end
}

// A row of the output. Tokens past the end repeat the last.
fn row_of(tile: u32, token: u32) -> u32 {
    return select(min(tile * TOKENS + token, row_count() - 1u), tile, TOKENS == 1u);
}

// Quad `at` of a token's input, multiplied by its routing weight but not yet by the norm weight.
fn activations(tile: u32, token: u32, at: u32) -> vec4<f32> {
#if COMBINES
    let assignment = tile * SLOTS + at / (8u * SLOT_CHUNKS);
    return routing_weights[assignment] * input_quad(assignment, at % (8u * SLOT_CHUNKS));
#elif BY_HEAD
    return input_quad(tile, at);
#elif OWN_INPUTS
    return input_quad(tile, at);
#elif ROUTED
    return input_quad(tile / TOP_K, at);
#else
    return input_quad(row_of(tile, token), at);
#end
}

#if FIXED_POINT
#include fixed_point

// The high and the low bytes of each half chunk, and its summary. Gate and up share their input,
// unless each has column factors of its own.
var<workgroup> input_codes: array<vec4<u32>, TOKENS * INPUTS * ALL_CHUNKS * 4u>;
var<workgroup> input_summaries: array<vec2<f32>, TOKENS * INPUTS * ALL_CHUNKS * 2u>;

fn held_codes(token: u32, stream: u32, index: u32, vector: u32) -> vec4<u32> {
    return input_codes[((token * INPUTS + stream % INPUTS) * ALL_CHUNKS + index) * 4u + vector];
}

fn held_summaries(token: u32, stream: u32, index: u32) -> vec4<f32> {
    let at = ((token * INPUTS + stream % INPUTS) * ALL_CHUNKS + index) * 2u;
    return vec4(input_summaries[at], input_summaries[at + 1u]);
}
#elif HOLDS_FLOATS
var<workgroup> input_quads: array<vec4<f32>, TOKENS * ALL_CHUNKS * 8u>;
#end

#each WEIGHT
// Reads a token's input, rounds it if FIXED_POINT, and returns its norm's 1 / RMS.
fn prepare$(tile: u32, token: u32) -> f32 {
#unroll turn INPUT_TURNS
    let half = turn * THREADS + thread;
    if half < 2u * ALL_CHUNKS {
        var squares = 0.0;
        var quads: array<vec4<f32>, 4>;
#unroll q 4
        let values = activations(tile, token, 4u * half + q);
        squares += sum_of_squares(values);
        quads[q] = with_norm_weight(values, 4u * half + q);
#if HOLDS_FLOATS
        input_quads[token * 8u * ALL_CHUNKS + 4u * half + q] = quads[q];
#end
#end
        put_squares(half, squares);
#unroll m INPUTS
        var own = quads;
#if COLUMN_FACTORS
#unroll o 2
        let expert = expert_of(tile, half / (2u * CHUNKS));
        let factors = column_factors$(m, expert, half % (2u * CHUNKS) * 2u + o);
        own[2u * o] *= widen(factors.xy);
        own[2u * o + 1u] *= widen(factors.zw);
#end
#end
        let fixed = to_fixed_point(own);
        let at = (token * INPUTS + m) * 2u * ALL_CHUNKS + half;
        input_codes[2u * at] = fixed.high;
        input_codes[2u * at + 1u] = fixed.low;
        input_summaries[at] = fixed.summary;
#end
    }
#end
    return norm_factor();
}

#include matvec_products

// The round that starts `first` chunks into the span which starts at chunk `start`.
fn fetch_round$(
    tile: u32,
    row: u32,
    start: u32,
    first: u32,
) -> array<array<Chunk$, STREAMS>, IN_FLIGHT> {
    var chunks: array<array<Chunk$, STREAMS>, IN_FLIGHT>;
#unroll c IN_FLIGHT
    let index = known_chunk(start + first + c * LANES);
#unroll s STREAMS
    let slot = select(0u, index / CHUNKS, SLOTS > 1u);
    chunks[c][s] = fetch$(s % MATRICES, expert_of(tile, slot), stream_row$(row, s), index - slot * CHUNKS);
#end
#end
    return chunks;
}

// Starts a thread's sums from its lane of the LoRA deltas.
fn start_sums$(tile: u32, row: u32, lane: u32) {
#unroll t TOKENS
#if COMBINES
    var deltas = vec2(0.0);
#unroll slot SLOTS
    deltas += routing_weights[tile * SLOTS + slot] * deltas$(tile * SLOTS + slot, row, lane);
#end
#else
    let deltas = deltas$(row_of(tile, t), row, lane);
#end
#unroll m MATRICES
    sums[t * MATRICES + m] = deltas[m];
#end
#end
}

// The biases of one result. With COMBINES, each expert's counts by its routing weight.
fn tile_biases$(tile: u32, row: u32) -> vec2<f32> {
#if COMBINES
    var biases = vec2(0.0);
#if BIASED
#unroll slot SLOTS
    biases += routing_weights[tile * SLOTS + slot] * biases$(expert_of(tile, slot), row);
#end
#end
    return biases;
#else
    return biases$(expert_of(tile, 0u), row);
#end
}

// There are at least four slices and at most four tokens, so each result has a thread.
fn write_band$(band: u32, tile: u32, factors: array<f32, TOKENS>, base: f32) {
    let token = thread / BAND_ROWS;
    if token < TOKENS {
        let row = band * BAND_ROWS + thread % BAND_ROWS;
        let biases = tile_biases$(tile, row);
        let totals = totals_of(vec2(token, thread % BAND_ROWS));
        var factor = 1.0;
#unroll t TOKENS
        factor = select(factor, factors[t], token == t);
#end
        if TOKENS == 1u || tile * TOKENS + token < row_count() {
            write$(tile * TOKENS + token, row, epilogue$(row, fma(totals, vec2(factor), biases), base));
        }
    }
}

fn run_band$(band: u32, tile: u32) {
    let slice = thread / 16u % SLICES;
    let row_in_band = thread / (16u * SLICES) * 16u + thread % 16u;
    let row = band * BAND_ROWS + row_in_band;
    let lane = slice % LANES;
    let start = slice / LANES * PART_CHUNKS;
    var chunks = fetch_round$(tile, row, start, lane);
#if ADAPTED
    if slice < LANES {
        start_sums$(tile, row, lane);
    }
#end
    var base = 0.0;
    if thread < TOKENS * BAND_ROWS {
        base = base$(row_of(tile, thread / BAND_ROWS), band * BAND_ROWS + thread % BAND_ROWS);
    }

    var factors: array<f32, TOKENS>;
    for (var token = 0u; token < TOKENS; token++) {
        let factor = prepare$(tile, token);
#unroll t TOKENS
        factors[t] = select(factors[t], factor, token == t);
#end
    }
    workgroupBarrier();

    for (var first = 0u; first < SPAN; first += ROUND) {
        var current = chunks;
        // The branch keeps a compiler from moving these loads down to where they are needed.
        if PREFETCHES && first + ROUND < SPAN {
            chunks = fetch_round$(tile, row, start, first + ROUND + lane);
        }
#unroll c IN_FLIGHT
        end_part_before(first, c);
        let offset = first + lane + c * LANES;
        if is_own_chunk(start, offset) {
            accumulate$(current[c], row, tile, start + offset);
        }
#end
        if !PREFETCHES && first + ROUND < SPAN {
            chunks = fetch_round$(tile, row, start, first + ROUND + lane);
        }
    }
    end_part();

#unroll t TOKENS
#unroll m MATRICES
    let at = t * MATRICES + m;
    partial_sums[at * THREADS + slice * BAND_ROWS + row_in_band] = earlier_sums[at];
#end
#end
    workgroupBarrier();
    write_band$(band, tile, factors, base);
}
#end
