// output = epilogue(norm(x) Wᵀ + bias + LoRA delta) for a few rows of x: the memory-bound GEMM of
// decoding.
//
// A workgroup takes one band of W's rows and one token tile. Sixteen consecutive threads take the
// sixteen rows of a weight tile, so their loads coalesce, and SLICES such groups interleave along
// K. A thread loads IN_FLIGHT chunks in each round, and the first loads start before the input is
// read.
//
// With FIXED_POINT it uses packed dot products: see fixed_point.wgsl. Each workgroup first rounds
// the whole input for itself. That takes too much time and workgroup memory for many tokens or long
// rows, so their input is STAGED: see matvec_staging.wgsl.
//
// A token tile is up to TOKENS tokens, or one assignment of a token to an expert. With COMBINES
// (the experts' down projection) it is one token, whose experts' rows are concatenated along K in
// SLOTS, so that a single sum combines them.

#include batch
#if NORMED
#include reduce
#end
#include input
#include gemm

#if ROUTED
@group(0) @binding(auto) var<storage> experts: array<u32>;
#end
#if COMBINES
@group(0) @binding(auto) var<storage> routing_weights: array<f32>;
#end

const SLOT_CHUNKS = ALL_CHUNKS / SLOTS;
const ROUND = IN_FLIGHT * SLICES;

var<workgroup> partial_sums: array<f32, TOKENS * MATRICES * THREADS>;

fn has_work(tile: u32) -> bool {
    return !SPARE_ROWS || tile * TOKENS * SLOTS < row_count() * TOP_K;
}

fn expert_of(tile: u32, slot: u32) -> u32 {
#if ROUTED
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
    let quad = at % (8u * SLOT_CHUNKS);
#if COMBINES
    let assignment = tile * SLOTS + at / (8u * SLOT_CHUNKS);
    return routing_weights[assignment] * input_quad(assignment, quad);
#elif ROUTED
    return input_quad(tile / TOP_K, quad);
#else
    return input_quad(row_of(tile, token), quad);
#end
}

#if FIXED_POINT
const HELD_CHUNKS = select(ALL_CHUNKS, ROUND, STAGED);
// The high and the low bytes of each half chunk, and its summary. Gate and up share their input,
// unless each has column factors of its own.
var<workgroup> input_codes: array<vec4<u32>, TOKENS * INPUTS * HELD_CHUNKS * 4u>;
var<workgroup> summaries: array<vec2<f32>, TOKENS * INPUTS * HELD_CHUNKS * 2u>;

fn packed_dot(codes: vec4<u32>, inputs: vec4<u32>, start: i32) -> i32 {
    var sum = start;
#unroll q 4
    sum += dot4I8Packed(codes[q], inputs[q]);
#end
    return sum;
}
#end
#if STAGED
#include matvec_staging
#elif FIXED_POINT
#include fixed_point
#end

#each WEIGHT
// Reads a token's input, rounds it if FIXED_POINT, and returns its norm's 1 / RMS.
fn prepare$(tile: u32, token: u32) -> f32 {
    var squares = 0.0;
#unroll turn INPUT_TURNS
    let half = turn * THREADS + thread;
    if half < 2u * ALL_CHUNKS {
        var quads: array<vec4<f32>, 4>;
#unroll q 4
        let values = activations(tile, token, 4u * half + q);
        squares += dot(values, values);
        quads[q] = with_norm_weight(values, 4u * half + q);
#end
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
        summaries[at] = fixed.summary;
#end
    }
#end
    return norm_factor(squares);
}

// Adds the products of one chunk of each matrix, with every token. `index` counts the chunks that
// the workgroup holds.
fn accumulate$(
    sums: ptr<function, array<f32, TOKENS * MATRICES>>,
    chunks: array<Chunk$, MATRICES>,
    row: u32,
    tile: u32,
    index: u32,
) {
    var scales: array<vec4<f32>, MATRICES>;
#unroll m MATRICES
    scales[m] = scales$(chunks[m], row);
#end
#if FIXED_POINT
#unroll h 2
    var codes: array<vec4<u32>, MATRICES>;
    var offsets: array<f32, MATRICES>;
#unroll m MATRICES
    // Eight-bit codes are made signed. The zero point of narrower ones becomes an offset.
#unroll q 4
    codes[m][q] = codes$(chunks[m], 4u * h + q) ^ ((ZERO & 128u) * 0x01010101u);
#end
    offsets[m] = scales[m][2u + h] - f32(ZERO % 128u) * scales[m][h];
#end
#unroll t TOKENS
#unroll m MATRICES
    let at = ((t * INPUTS + m % INPUTS) * HELD_CHUNKS + index) * 2u + h;
    let high = packed_dot(codes[m], input_codes[2u * at], 0);
    let product = f32(packed_dot(codes[m], input_codes[2u * at + 1u], 256 * high));
    let summary = summaries[at];
    var sum = fma(product * summary.x, scales[m][h], (*sums)[t * MATRICES + m]);
    if OFFSETS || ZERO % 128u > 0u {
        sum = fma(offsets[m], summary.y, sum);
    }
    (*sums)[t * MATRICES + m] = sum;
#end
#end
#end
#else
#unroll m MATRICES
#unroll t TOKENS
    var sum = 0.0;
#unroll q 8
    let inputs = with_norm_weight(activations(tile, t, 8u * index + q), 8u * index + q);
    sum += dot(values$(chunks[m], scales[m], q), inputs);
#end
    (*sums)[t * MATRICES + m] += sum;
#end
#end
#end
}

fn fetch_round$(tile: u32, row: u32, first: u32) -> array<array<Chunk$, MATRICES>, IN_FLIGHT> {
    var chunks: array<array<Chunk$, MATRICES>, IN_FLIGHT>;
#unroll c IN_FLIGHT
    let index = min(first + c * SLICES, ALL_CHUNKS - 1u);
#unroll m MATRICES
    chunks[c][m] = fetch$(m, expert_of(tile, index / CHUNKS), row, index % CHUNKS);
#end
#end
    return chunks;
}

// Initialises a thread's partial sums with its slice of the LoRA deltas.
fn start_sums$(tile: u32, row: u32, slice: u32, first: u32) {
#unroll t TOKENS
#if COMBINES
    var deltas = vec2(0.0);
#unroll slot SLOTS
    deltas += routing_weights[tile * SLOTS + slot] * deltas$(tile * SLOTS + slot, row, slice);
#end
#else
    let deltas = deltas$(row_of(tile, t), row, slice);
#end
#unroll m MATRICES
    partial_sums[(t * MATRICES + m) * THREADS + first] = deltas[m];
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

fn run_band$(band: u32, tile: u32) {
    let slice = thread / 16u % SLICES;
    let row_in_band = thread / (16u * SLICES) * 16u + thread % 16u;
    let row = min(band * BAND_ROWS + row_in_band, SHARD_ROWS - 1u);
#if STAGED
    fetch_inputs(tile, 0u);
#end
    var chunks = fetch_round$(tile, row, slice);
#if ADAPTED
    start_sums$(tile, row, slice, slice * BAND_ROWS + row_in_band);
#end

    var factors: array<f32, TOKENS>;
    var sums: array<f32, TOKENS * MATRICES>;
#if STAGED
#unroll t TOKENS
    factors[t] = row_factors[row_of(tile, t)];
#end
    for (var first = 0u; first < ALL_CHUNKS; first += ROUND) {
        put_inputs();
        var current = chunks;
        if first + ROUND < ALL_CHUNKS {
            fetch_inputs(tile, first + ROUND);
            chunks = fetch_round$(tile, row, first + ROUND + slice);
        }
        workgroupBarrier();
#unroll c IN_FLIGHT
        if ALL_CHUNKS % ROUND == 0u || first + slice + c * SLICES < ALL_CHUNKS {
            accumulate$(&sums, current[c], row, tile, slice + c * SLICES);
        }
#end
        workgroupBarrier();
    }
#else
    for (var token = 0u; token < TOKENS; token++) {
        let factor = prepare$(tile, token);
#unroll t TOKENS
        factors[t] = select(factors[t], factor, token == t);
#end
    }
    workgroupBarrier();
    for (var first = 0u; first < ALL_CHUNKS; first += ROUND) {
#unroll c IN_FLIGHT
        let index = first + slice + c * SLICES;
        if ALL_CHUNKS % ROUND == 0u || index < ALL_CHUNKS {
            accumulate$(&sums, chunks[c], row, tile, index);
        }
#end
        if first + ROUND < ALL_CHUNKS {
            chunks = fetch_round$(tile, row, first + ROUND + slice);
        }
    }
#end

#unroll t TOKENS
#unroll m MATRICES
    let at = (t * MATRICES + m) * THREADS + slice * BAND_ROWS + row_in_band;
#if ADAPTED
    partial_sums[at] += sums[t * MATRICES + m] * factors[t];
#else
    partial_sums[at] = sums[t * MATRICES + m] * factors[t];
#end
#end
#end
    workgroupBarrier();
    for (var result = thread; result < TOKENS * BAND_ROWS; result += THREADS) {
        let token = result / BAND_ROWS;
        let at = token * MATRICES * THREADS + result % BAND_ROWS;
        let own = band * BAND_ROWS + result % BAND_ROWS;
        var totals = tile_biases$(tile, own);
#unroll s SLICES
#unroll m MATRICES
            totals[m] += partial_sums[at + m * THREADS + s * BAND_ROWS];
#end
#end
        if TOKENS == 1u || tile * TOKENS + token < row_count() {
            write$(tile * TOKENS + token, own, epilogue$(tile * TOKENS + token, own, totals));
        }
    }
}
#end
