// A product with a few rows of input, which runs at the speed that its weights can be read.
//
// Sixteen threads in a row take the sixteen rows of a tile, so their loads join up, and the slices
// of a workgroup take turns along those rows. The first loads start before the input is read.
// With packed dots, each workgroup first rounds the input to int8, with a scale for every 16.
//
// A job is a few tokens, or one token and one of its experts. A mixing job lays the rows of all
// of a token's experts end to end, in slots, so that one sum runs over them.

#include batch
#if NORMED
#include reduce
#end
#include input
#include product

#if ROUTED
@group(0) @binding(auto) var<storage> experts: array<u32>;
#end
#if MIXES
@group(0) @binding(auto) var<storage> shares: array<f32>;
#end

const SLOT_CHUNKS = ALL_CHUNKS / SLOTS;

var<workgroup> partial_sums: array<f32, TOKENS * MATRICES * THREADS>;

fn has_work(job: u32) -> bool {
    return !SPARE_ROWS || job * SLOTS < batch.rows[ROWS] * TOP_K;
}

fn expert_of(job: u32, slot: u32) -> u32 {
#if ROUTED
    return experts[job * SLOTS + slot];
#else
    return 0u;
#end
}

// A row of the output. Tokens past the end repeat the last.
fn row_of(job: u32, token: u32) -> u32 {
    return select(min(job * TOKENS + token, batch.rows[ROWS] - 1u), job, TOKENS == 1u);
}

// Quad `at` of a token's input, with its share but without its gain.
fn activations(job: u32, token: u32, at: u32) -> vec4<f32> {
    let quad = at % (8u * SLOT_CHUNKS);
#if MIXES
    let pair = job * SLOTS + at / (8u * SLOT_CHUNKS);
    return shares[pair] * input_quad(pair, quad);
#elif ROUTED
    return input_quad(job / TOP_K, quad);
#else
    return input_quad(row_of(job, token), quad);
#end
}

#if INT8
// Gate and up share their input, unless each has column factors of its own.
var<workgroup> rounded: array<vec4<u32>, TOKENS * INPUTS * ALL_CHUNKS * 2u>;
// The scale of each half chunk, and the sum of its rounded values.
var<workgroup> summaries: array<vec2<f32>, TOKENS * INPUTS * ALL_CHUNKS * 2u>;

fn round_half(at: u32, quads: array<vec4<f32>, 4>) {
    let top = max(max(peak(quads[0]), peak(quads[1])), max(peak(quads[2]), peak(quads[3])));
    let inverse = 127.0 / max(top, 1e-30);
    var codes: vec4<u32>;
    var sum = 0;
    // Rounding would hide a NaN or an infinity, which must reach the result.
    var spoilt = 0u;
#unroll q 4
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    codes[q] = pack4xU8(bitcast<vec4<u32>>(quads[q].xzyw * inverse + 12582912.0));
    sum += dot4I8Packed(codes[q], 0x01010101u);
    spoilt = max(spoilt, bitcast<u32>(dot(quads[q], vec4(0.25))) & 0x7fffffffu);
#end
    let scale = select(top / 127.0, bitcast<f32>(spoilt), spoilt >= 0x7f800000u);
    rounded[at] = codes;
    summaries[at] = vec2(scale, scale * f32(sum));
}
#end

#each PART
// Reads a token's input, and returns its norm's factor.
fn prepare$(job: u32, token: u32) -> f32 {
    var squares = 0.0;
#unroll turn INPUT_TURNS
    let half = turn * THREADS + thread;
    if half < 2u * ALL_CHUNKS {
        var quads: array<vec4<f32>, 4>;
#unroll q 4
        let values = activations(job, token, 4u * half + q);
        squares += dot(values, values);
        quads[q] = with_gain(values, 4u * half + q);
#end
#unroll m INPUTS
        var own = quads;
#if COLUMN_FACTORS
#unroll o 2
        let expert = expert_of(job, half / (2u * CHUNKS));
        let factors = column_factors$(m, expert, half % (2u * CHUNKS) * 2u + o);
        own[2u * o] *= widen(factors.xy);
        own[2u * o + 1u] *= widen(factors.zw);
#end
#end
        round_half((token * INPUTS + m) * 2u * ALL_CHUNKS + half, own);
#end
    }
#end
    return norm_factor(squares);
}

fn chunk_dot$(chunk: Chunk$, row: u32, matrix: u32, job: u32, token: u32, index: u32) -> f32 {
    let scales = scales$(chunk, row);
    var sum = 0.0;
#if INT8
#unroll h 2
    let at = ((token * INPUTS + matrix % INPUTS) * ALL_CHUNKS + index) * 2u + h;
    let inputs = rounded[at];
    var whole = 0;
#unroll q 4
    // Codes that need all eight bits are made signed. For others the zero joins the offset.
    whole += dot4I8Packed(codes$(chunk, 4u * h + q) ^ ((ZERO & 128u) * 0x01010101u), inputs[q]);
#end
    let summary = summaries[at];
    sum += scales[h] * (f32(whole) * summary.x - f32(ZERO % 128u) * summary.y);
#if OFFSETS
    sum += scales[2u + h] * summary.y;
#end
#end
#else
#unroll q 8
    let inputs = with_gain(activations(job, token, 8u * index + q), 8u * index + q);
    sum += dot(values$(chunk, scales, q), inputs);
#end
#end
    return sum;
}

fn fetch_round$(job: u32, row: u32, first: u32) -> array<Chunk$, IN_FLIGHT * MATRICES> {
    var chunks: array<Chunk$, IN_FLIGHT * MATRICES>;
#unroll c IN_FLIGHT
    let index = min(first + c * SLICES, ALL_CHUNKS - 1u);
#unroll m MATRICES
    chunks[c * MATRICES + m] = fetch$(m, expert_of(job, index / CHUNKS), row, index % CHUNKS);
#end
#end
    return chunks;
}

// Starts a thread's partial sums with its slice of the low-rank terms.
fn start_sums$(job: u32, row: u32, slice: u32, first: u32) {
#unroll t TOKENS
#if MIXES
    var terms = vec2(0.0);
#unroll slot SLOTS
    terms += shares[job * SLOTS + slot] * terms$(job * SLOTS + slot, row, slice);
#end
#else
    let terms = terms$(row_of(job, t), row, slice);
#end
#unroll m MATRICES
    partial_sums[(t * MATRICES + m) * THREADS + first] = terms[m];
#end
#end
}

fn part$(band: u32, job: u32) {
    let slice = thread / 16u % SLICES;
    let row_in_band = thread / (16u * SLICES) * 16u + thread % 16u;
    let row = min(band * BAND_ROWS + row_in_band, TILES * 16u - 1u);
    var chunks = fetch_round$(job, row, slice);
#if ADAPTED
    start_sums$(job, row, slice, slice * BAND_ROWS + row_in_band);
#end

    var factors: vec4<f32>;
    for (var token = 0u; token < TOKENS; token++) {
        factors = select(factors, vec4(prepare$(job, token)), vec4(token) == vec4(0u, 1u, 2u, 3u));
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
            sums[t * MATRICES + m] += chunk_dot$(chunks[c * MATRICES + m], row, m, job, t, index);
#end
#end
        }
#end
        if first + ROUND < ALL_CHUNKS {
            chunks = fetch_round$(job, row, first + ROUND + slice);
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
        var totals: vec2<f32>;
#unroll s SLICES
#unroll m MATRICES
            totals[m] += partial_sums[at + m * THREADS + s * BAND_ROWS];
#end
#end
        if TOKENS == 1u || job * TOKENS + token < batch.rows[ROWS] {
            let own = band * BAND_ROWS + result % BAND_ROWS;
            write$(job * TOKENS + token, own, finish$(job * TOKENS + token, own, totals));
        }
    }
}
#end
