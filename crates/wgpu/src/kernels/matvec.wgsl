// output = epilogue(norm(x) Wᵀ + bias + LoRA delta) for a few rows of x: the memory-bound GEMM of
// decoding.
//
// A workgroup takes one band of W's rows and one token tile. Sixteen consecutive threads take the
// sixteen rows of a weight tile, so their loads coalesce, and SLICES such groups interleave along
// K. The first weight loads start before the input is read. With INT8, each workgroup first
// quantises the input to int8, with a scale per 16 values, and uses packed dot products.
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

var<workgroup> partial_sums: array<f32, TOKENS * MATRICES * THREADS>;

fn has_work(tile: u32) -> bool {
    return !SPARE_ROWS || tile * SLOTS < batch.rows[ROWS] * TOP_K;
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
    return select(min(tile * TOKENS + token, batch.rows[ROWS] - 1u), tile, TOKENS == 1u);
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

#if INT8
// Gate and up share their input, unless each has column factors of its own.
var<workgroup> quantised: array<vec4<u32>, TOKENS * INPUTS * ALL_CHUNKS * 2u>;
// For each half chunk: its scale, and the sum of its dequantised values.
var<workgroup> summaries: array<vec2<f32>, TOKENS * INPUTS * ALL_CHUNKS * 2u>;

fn quantise_half(at: u32, quads: array<vec4<f32>, 4>) {
    let largest =
        max(max(absmax(quads[0]), absmax(quads[1])), max(absmax(quads[2]), absmax(quads[3])));
    let inverse = 127.0 / max(largest, 1e-30);
    var codes: vec4<u32>;
    var sum = 0;
    // Rounding would hide a NaN or an infinity, which must reach the result.
    var non_finite = 0u;
#unroll q 4
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    codes[q] = pack4xU8(bitcast<vec4<u32>>(quads[q].xzyw * inverse + 12582912.0));
    sum += dot4I8Packed(codes[q], 0x01010101u);
    non_finite = max(non_finite, bitcast<u32>(dot(quads[q], vec4(0.25))) & 0x7fffffffu);
#end
    let scale = select(largest / 127.0, bitcast<f32>(non_finite), non_finite >= 0x7f800000u);
    quantised[at] = codes;
    summaries[at] = vec2(scale, scale * f32(sum));
}
#end

#each WEIGHT
// Reads a token's input, quantises it if INT8, and returns its norm's 1 / RMS.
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
        quantise_half((token * INPUTS + m) * 2u * ALL_CHUNKS + half, own);
#end
    }
#end
    return norm_factor(squares);
}

fn chunk_dot$(chunk: Chunk$, row: u32, matrix: u32, tile: u32, token: u32, index: u32) -> f32 {
    let scales = scales$(chunk, row);
    var sum = 0.0;
#if INT8
#unroll h 2
    let at = ((token * INPUTS + matrix % INPUTS) * ALL_CHUNKS + index) * 2u + h;
    let inputs = quantised[at];
    var dot_product = 0;
#unroll q 4
    // Eight-bit codes are made signed. For narrower ones, the zero point is applied through the
    // sum.
    dot_product +=
        dot4I8Packed(codes$(chunk, 4u * h + q) ^ ((ZERO & 128u) * 0x01010101u), inputs[q]);
#end
    let summary = summaries[at];
    sum += scales[h] * (f32(dot_product) * summary.x - f32(ZERO % 128u) * summary.y);
#if OFFSETS
    sum += scales[2u + h] * summary.y;
#end
#end
#else
#unroll q 8
    let inputs = with_norm_weight(activations(tile, token, 8u * index + q), 8u * index + q);
    sum += dot(values$(chunk, scales, q), inputs);
#end
#end
    return sum;
}

fn fetch_round$(tile: u32, row: u32, first: u32) -> array<Chunk$, IN_FLIGHT * MATRICES> {
    var chunks: array<Chunk$, IN_FLIGHT * MATRICES>;
#unroll c IN_FLIGHT
    let index = min(first + c * SLICES, ALL_CHUNKS - 1u);
#unroll m MATRICES
    chunks[c * MATRICES + m] = fetch$(m, expert_of(tile, index / CHUNKS), row, index % CHUNKS);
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
    var chunks = fetch_round$(tile, row, slice);
#if ADAPTED
    start_sums$(tile, row, slice, slice * BAND_ROWS + row_in_band);
#end

    var factors: vec4<f32>;
    for (var token = 0u; token < TOKENS; token++) {
        factors = select(factors, vec4(prepare$(tile, token)), vec4(token) == vec4(0u, 1u, 2u, 3u));
    }
    workgroupBarrier();

    var sums: array<f32, TOKENS * MATRICES>;
    const ROUND = IN_FLIGHT * SLICES;
    for (var first = 0u; first < ALL_CHUNKS; first += ROUND) {
#unroll c IN_FLIGHT
        let index = first + slice + c * SLICES;
        if ALL_CHUNKS % ROUND == 0u || index < ALL_CHUNKS {
#unroll m MATRICES
#unroll t TOKENS
            sums[t * MATRICES + m] += chunk_dot$(chunks[c * MATRICES + m], row, m, tile, t, index);
#end
#end
        }
#end
        if first + ROUND < ALL_CHUNKS {
            chunks = fetch_round$(tile, row, first + ROUND + slice);
        }
    }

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
        if TOKENS == 1u || tile * TOKENS + token < batch.rows[ROWS] {
            write$(tile * TOKENS + token, own, epilogue$(tile * TOKENS + token, own, totals));
        }
    }
}
#end
