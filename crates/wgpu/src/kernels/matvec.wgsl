// output = epilogue(norm(x) Wᵀ + bias + LoRA delta) for a few rows of x: the memory-bound GEMM of
// decoding.
//
// A workgroup takes one band of W's rows and one token tile. Sixteen consecutive threads take the
// sixteen rows of a weight tile, so their loads coalesce, and SLICES such groups divide
// K. A thread loads IN_FLIGHT chunks in each round, and the first loads start before the input is
// read. If it has the registers, it PREFETCHES a round while it multiplies the one before. It has
// OWN_ROWS rows, 1 or 2, which share its loads of the input.
//
// The order of every sum follows from the weight's shape alone, so that a token gets the same bits
// beside any others. K is cut into PARTS runs of PART_CHUNKS, and LANES threads interleave along
// each. A workgroup with PARTS * LANES slices takes the parts side by side. One with only LANES is
// SERIAL, and takes one after another.
//
// With FIXED_POINT it uses packed dot products: see fixed_point.wgsl. Each workgroup first rounds
// the whole input for itself. That takes too much time and workgroup memory for many tokens or long
// rows, so their input is STAGED: see matvec_staging.wgsl. Without FIXED_POINT, a workgroup that has
// the room HOLDS_FLOATS: it keeps a copy of its input, times the norm weight.
//
// A token tile is up to TOKENS tokens, or one assignment of a token to an expert. With COMBINES
// (the experts' down projection) it is one token, whose experts' rows are concatenated along K in
// SLOTS, so that a single sum combines them. With BY_HEAD it is one of a token's TOP_K heads.

#include batch
#include input
#include half_squares
#include gemm

#if BY_HEAD
#elif ROUTED
@group(0) @binding(auto) var<storage> experts: array<u32>;
#end
#if COMBINES
@group(0) @binding(auto) var<storage> routing_weights: array<f32>;
#end

const SLOT_CHUNKS = ALL_CHUNKS / SLOTS;
const ROUND = IN_FLIGHT * LANES;
// The chunks that a thread walks along.
const SPAN = select(PART_CHUNKS, ALL_CHUNKS, SERIAL);
// The rows of the band that have a thread each.
const GROUP_ROWS = BAND_ROWS / OWN_ROWS;

// [token][stream], for the current part and for those before it. A stream is one matrix of one of a
// thread's rows.
var<private> sums: array<f32, TOKENS * STREAMS>;
var<private> earlier_sums: array<f32, TOKENS * STREAMS>;
// [token][matrix][slice][row], for one of each thread's rows at a time.
var<workgroup> partial_sums: array<f32, TOKENS * MATRICES * THREADS>;

fn end_part() {
#unroll t TOKENS
#unroll s STREAMS
    earlier_sums[t * STREAMS + s] += sums[t * STREAMS + s];
    sums[t * STREAMS + s] = 0.0;
#end
#end
}

// Ends a part if the next starts with the `c`th chunks of the round from chunk `first` on.
fn end_part_before(first: u32, c: u32) {
    let at = first + c * LANES;
    let may_end = SERIAL && PARTS > 1u && (c == 0u || PART_CHUNKS % ROUND != 0u);
    if may_end && at % PART_CHUNKS == 0u && at > 0u && at < ALL_CHUNKS {
        end_part();
    }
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
#elif HOLDS_FLOATS
var<workgroup> input_quads: array<vec4<f32>, TOKENS * ALL_CHUNKS * 8u>;
#end
#if STAGED
#include matvec_staging
#elif FIXED_POINT
#include fixed_point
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
        squares += dot(values, values);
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
        summaries[at] = fixed.summary;
#end
    }
#end
    return norm_factor();
}

// The weight row of one of a thread's streams.
fn stream_row$(first_row: u32, stream: u32) -> u32 {
    return min(first_row + stream / MATRICES * GROUP_ROWS, SHARD_ROWS - 1u);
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
    let index = min(start + min(first + c * LANES, SPAN - 1u), ALL_CHUNKS - 1u);
#unroll s STREAMS
    let slot = select(0u, index / CHUNKS, SLOTS > 1u);
    chunks[c][s] = fetch$(s % MATRICES, expert_of(tile, slot), stream_row$(row, s), index - slot * CHUNKS);
#end
#end
    return chunks;
}

// Starts a thread's sums from its lane of the LoRA deltas.
fn start_sums$(tile: u32, first_row: u32, lane: u32) {
#unroll t TOKENS
#unroll r OWN_ROWS
    let row = stream_row$(first_row, r * MATRICES);
#if COMBINES
    var deltas = vec2(0.0);
#unroll slot SLOTS
    deltas += routing_weights[tile * SLOTS + slot] * deltas$(tile * SLOTS + slot, row, lane);
#end
#else
    let deltas = deltas$(row_of(tile, t), row, lane);
#end
#unroll m MATRICES
    sums[t * STREAMS + r * MATRICES + m] = deltas[m];
#end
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

// Adds up `partial_sums`, and writes the results of the GROUP_ROWS rows from `first_row` on.
fn write_rows$(first_row: u32, tile: u32, factors: array<f32, TOKENS>) {
    for (var result = thread; result < TOKENS * GROUP_ROWS; result += THREADS) {
        let token = result / GROUP_ROWS;
        let at = token * MATRICES * THREADS + result % GROUP_ROWS;
        let row = first_row + result % GROUP_ROWS;
        let biases = tile_biases$(tile, row);
        var totals = vec2(0.0);
#unroll l LANES
#unroll m MATRICES
        var total = partial_sums[at + m * THREADS + l * GROUP_ROWS];
#unroll p LATER_PARTS
        total += partial_sums[at + m * THREADS + ((p + 1u) * LANES + l) * GROUP_ROWS];
#end
        totals[m] += total;
#end
#end
        var factor = 1.0;
#unroll t TOKENS
        factor = select(factor, factors[t], token == t);
#end
        if TOKENS == 1u || tile * TOKENS + token < row_count() {
            let pair = fma(totals, vec2(factor), biases);
            write$(tile * TOKENS + token, row, epilogue$(tile * TOKENS + token, row, pair));
        }
    }
}

fn run_band$(band: u32, tile: u32) {
    let slice = thread / 16u % SLICES;
    let row_in_band = thread / (16u * SLICES) * 16u + thread % 16u;
    let row = band * BAND_ROWS + row_in_band;
    let lane = slice % LANES;
    let start = slice / LANES * PART_CHUNKS;
#if STAGED
    fetch_inputs(tile, 0u);
#end
    var chunks = fetch_round$(tile, row, start, lane);
#if ADAPTED
    if slice < LANES {
        start_sums$(tile, row, lane);
    }
#end

    var factors: array<f32, TOKENS>;
#if STAGED
#unroll t TOKENS
    factors[t] = row_factors[row_of(tile, t)];
#end
#else
    for (var token = 0u; token < TOKENS; token++) {
        let factor = prepare$(tile, token);
#unroll t TOKENS
        factors[t] = select(factors[t], factor, token == t);
#end
    }
    workgroupBarrier();
#end
#if ADAPTED
    // The deltas have had the norm's factor, which the sums get at the end.
#unroll t TOKENS
#unroll s STREAMS
    sums[t * STREAMS + s] /= factors[t];
#end
#end
#end

    for (var first = 0u; first < SPAN; first += ROUND) {
#if STAGED
        put_inputs();
#end
        var current = chunks;
        // The branch keeps a compiler from moving these loads down to where they are needed.
        if PREFETCHES && first + ROUND < SPAN {
#if STAGED
            fetch_inputs(tile, first + ROUND);
#end
            chunks = fetch_round$(tile, row, start, first + ROUND + lane);
        }
#if STAGED
        workgroupBarrier();
#end
        const IS_EVEN = SPAN % ROUND == 0u && ALL_CHUNKS == SLICES / LANES * SPAN;
#unroll c IN_FLIGHT
        end_part_before(first, c);
        let offset = first + lane + c * LANES;
        if IS_EVEN || (offset < SPAN && start + offset < ALL_CHUNKS) {
            accumulate$(current[c], row, tile, select(start + offset, lane + c * LANES, STAGED));
        }
#end
#if STAGED
        workgroupBarrier();
#end
        if !PREFETCHES && first + ROUND < SPAN {
            chunks = fetch_round$(tile, row, start, first + ROUND + lane);
        }
    }
    end_part();

    for (var r = 0u; r < OWN_ROWS; r++) {
        if r > 0u {
            workgroupBarrier();
        }
#unroll t TOKENS
#unroll m MATRICES
        let at = t * STREAMS + m;
        let sum = select(earlier_sums[at], earlier_sums[at + STREAMS - MATRICES], r > 0u);
        partial_sums[(t * MATRICES + m) * THREADS + slice * GROUP_ROWS + row_in_band] = sum;
#end
#end
        workgroupBarrier();
        write_rows$(band * BAND_ROWS + r * GROUP_ROWS, tile, factors);
    }
}
#end
