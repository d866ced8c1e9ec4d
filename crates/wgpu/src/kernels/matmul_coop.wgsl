// output = epilogue(x Wᵀ + bias + LoRA delta) on cooperative matrices, for x of [tokens, K] from
// pack_input.wgsl and W of [N, K].
//
// A workgroup takes TILE_ROWS rows of W by TILE_TOKENS tokens, and each worker subgroup a block of
// that tile's fragments. Every step dequantises STEP_CHUNKS of each row to f16 in workgroup memory,
// beside the matching inputs, and prefetches the next step's. Cooperative matrices have no element
// access, so the accumulators leave through workgroup memory too. A thread then finishes runs of
// results: four at a time if they are IN_QUADS, and otherwise one.
//
// With too few tiles to fill the GPU, SPLITS workgroups share each tile's K (split-K), and
// epilogue.wgsl adds their results.
//
// Weights are multiplied by PRESCALE, a power of two, before they are rounded to f16.

#include matmul
#include coop_matrix
#if SPLIT
#include split_k
#end

const VECTOR_COLUMNS = 8u;
const STEP_OCTETS = 4u * STEP_CHUNKS;
const STEPS = PADDED_COLUMNS / 8u / STEP_OCTETS / SPLITS;
// One octet of padding per line of `operands` avoids bank conflicts.
const STRIDE = STEP_OCTETS + 1u;
const ROW_WORKERS = TILE_ROWS / (ROW_FRAGMENTS * SIDE);
// Each fragment of a gated tile is half gate and half up.
const FRAGMENT_ROWS = SIDE / MATRICES;
const LINE_RUNS = FRAGMENT_ROWS / RUN;

struct Destination {
    row: u32,
    factor: f32,
}

var<workgroup> results: array<f32, WORKERS * SIDE * SIDE>;
var<workgroup> destinations: array<Destination, TILE_TOKENS>;

// This workgroup's K split.
var<private> split: u32;

// Where this thread's input rows start, and the octets that it has prefetched from them.
var<private> sources: array<Source, OCTET_LOADS>;
var<private> octets: array<vec4<u32>, OCTET_LOADS>;

// Whether a load is among the first `count`. Usually all are, and the test compiles away.
fn is_load(load: u32, count: u32) -> bool {
    return count % THREADS == 0u || load < count;
}

// The fragment at which a worker's block starts: along the rows, and along the tokens.
fn block_of(worker: u32) -> vec2<u32> {
    return vec2(worker % ROW_WORKERS * ROW_FRAGMENTS, worker / ROW_WORKERS * TOKEN_FRAGMENTS);
}

// A run of results: its first row in the band, its token in the tile, and its index in `results`.
struct Place {
    row: u32,
    token: u32,
    at: u32,
}

// The run that a thread takes in one turn, while each worker has stored this fragment of its block.
fn place_of(fragment: u32, turn: u32) -> Place {
    let line = (turn * THREADS + thread) / LINE_RUNS % (WORKERS * SIDE);
    let corner = block_of(line / SIDE) + vec2(fragment % ROW_FRAGMENTS, fragment / ROW_FRAGMENTS);
    let row = thread % LINE_RUNS * RUN;
    return Place(corner.x * FRAGMENT_ROWS + row, corner.y * SIDE + line % SIDE, line * SIDE + row);
}

fn stored_results(at: u32) -> Results {
#if IN_QUADS
    return vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
#else
    return results[at];
#end
}

fn fetch_inputs(step: u32) {
    let index = (split * STEPS + step) * STEP_OCTETS + thread % STEP_OCTETS;
#unroll n OCTET_LOADS
    octets[n] = packed_vector(sources[n], index);
#end
}

fn put_inputs() {
#unroll n OCTET_LOADS
    let load = n * THREADS + thread;
    if is_load(load, TILE_TOKENS * STEP_OCTETS) {
        put_octet((TILE_ROWS + load / STEP_OCTETS) * STRIDE + load % STEP_OCTETS, octets[n]);
    }
#end
}

// Accumulates one step into a worker's block.
fn multiply(accumulators: ptr<function, array<Accumulator, FRAGMENTS>>) {
    let lines = block_of(subgroup.id) * SIDE;
#unroll k STEP_FRAGMENTS
    var inputs: array<MatrixA, TOKEN_FRAGMENTS>;
#unroll t TOKEN_FRAGMENTS
    inputs[t] = load_a((TILE_ROWS + lines.y + t * SIDE) * STRIDE + k * SIDE / 8u, STRIDE);
#end
#unroll r ROW_FRAGMENTS
    let weights = load_transposed((lines.x + r * SIDE) * STRIDE + k * SIDE / 8u, STRIDE);
#unroll t TOKEN_FRAGMENTS
    let fragment = t * ROW_FRAGMENTS + r;
    (*accumulators)[fragment] = coopMultiplyAdd(inputs[t], weights, (*accumulators)[fragment]);
#end
#end
#end
}

#each WEIGHT
fn halves$(chunk: Chunk$, scales: vec4<f32>, prescale: f32, octet: u32) -> vec4<u32> {
#if QUANTISED
    let scale = vec2(f16(prescale * scales[octet / 2u]));
    let offset = vec2(f16(prescale * scales[2u + octet / 2u]));
    // Adding a 0 that the compiler cannot see puts this in a register. A mask and an `|` are then
    // one instruction.
    let high_bytes = 0x64006400u + (launch.dynamic_count >> 31u);
    var words: vec4<u32>;
#unroll w 4
    // With 0x64 as its high byte, a code is the f16 1024 + code.
    let codes = (codes$(chunk, 2u * octet + w / 2u) >> (w % 2u * 8u)) & 0x00ff00ffu;
    var pair = fma(as_halves(codes | high_bytes) - f16(1024u + ZERO), scale, offset);
#if COLUMN_FACTORS
    pair *= as_halves(chunk.columns[octet][w]);
#end
    words[w] = as_word(pair);
#end
    return words;
#elif FLOAT16
    return chunk.vectors[octet];
#else
    let low = prescale * values$(chunk, scales, 2u * octet);
    return vec4(narrow(low), narrow(prescale * values$(chunk, scales, 2u * octet + 1u)));
#end
}

// Dequantises one of a step's chunks into its line of `operands`.
fn put_chunk$(load: u32, chunk: Chunk$) {
    let row = load % BAND_ROWS;
    let matrix = load % TILE_ROWS / BAND_ROWS;
    let line = row / FRAGMENT_ROWS * SIDE + matrix * FRAGMENT_ROWS + row % FRAGMENT_ROWS;
    let scales = scales$(chunk, row);
    let prescale = select(PRESCALE, UP_PRESCALE, matrix == 1u);
#unroll o 4
    put_octet(line * STRIDE + load / TILE_ROWS * 4u + o, halves$(chunk, scales, prescale, o));
#end
}

// Loads the residual of all of a thread's results at once, and not with a wait for each fragment.
fn fetch_bases$(band: u32) -> array<array<Results, RESULT_TURNS>, FRAGMENTS> {
    var bases: array<array<Results, RESULT_TURNS>, FRAGMENTS>;
#if RESIDUAL
#unroll f FRAGMENTS
#unroll n RESULT_TURNS
    let place = place_of(f, n);
    bases[f][n] = base$(destinations[place.token].row, band * BAND_ROWS + place.row);
#end
#end
#end
    return bases;
}

// Applies the epilogue to the fragment that each worker has stored, and writes it out.
fn write_fragments$(band: u32, tile: TokenTile, fragment: u32, bases: array<Results, RESULT_TURNS>) {
    // All loads come before the first store, so that their latencies overlap.
    var finished: array<Pair, RESULT_TURNS>;
#unroll n RESULT_TURNS
    let place = place_of(fragment, n);
    let row = band * BAND_ROWS + place.row;
    let destination = destinations[place.token];
    let own = stored_results(place.at) * (1.0 / PRESCALE);
    let up = stored_results(place.at + SIDE - FRAGMENT_ROWS) * (1.0 / UP_PRESCALE);
#if SPLIT
    finished[n] = Pair(own, up) * destination.factor;
#else
    let terms = deltas$(destination.row, row, 0u) + biases$(tile.expert, row);
    let factor = Results(destination.factor);
    let pair = Pair(fma(own, factor, terms[0]), fma(up, factor, terms[1]));
    finished[n][0] = epilogue$(row, pair, bases[n]);
#end
#end
#unroll n RESULT_TURNS
    let place = place_of(fragment, n);
    if is_load(n * THREADS + thread, WORKERS * SIDE * LINE_RUNS) && place.token < tile.count {
        let token = destinations[place.token].row;
#if SPLIT
#unroll m MATRICES
        let row = (FIRST_BAND + band) * BAND_ROWS + place.row;
        split_sums[split_sum_at(token, split, m, row)] = finished[n][m];
#end
#else
        write$(token, band * BAND_ROWS + place.row, finished[n][0]);
#end
    }
#end
}

// Loads this thread's chunks of one step.
fn fetch_chunks$(band: u32, expert: u32, step: u32) -> array<Chunk$, CHUNK_LOADS> {
    var chunks: array<Chunk$, CHUNK_LOADS>;
#unroll n CHUNK_LOADS
    let load = n * THREADS + thread;
    let row = min(band * BAND_ROWS + load % BAND_ROWS, TILES * 16u - 1u);
    let index = (split * STEPS + step) * STEP_CHUNKS + load / TILE_ROWS % STEP_CHUNKS;
    let known = select(min(index, CHUNKS - 1u), index, 32u * CHUNKS == PADDED_COLUMNS);
    chunks[n] = fetch$(load % TILE_ROWS / BAND_ROWS, expert, row, known);
#end
    return chunks;
}

fn run_band$(band: u32, tile_index: u32) {
    let tile = token_tile_at(tile_index / SPLITS);
    split = tile_index % SPLITS;
#unroll n OCTET_LOADS
    sources[n] = source_of(tile, (n * THREADS + thread) / STEP_OCTETS);
#end
    fetch_inputs(0u);
    var chunks = fetch_chunks$(band, tile.expert, 0u);
    for (var offset = thread; offset < TILE_TOKENS; offset += THREADS) {
        destinations[offset] = Destination(output_row(tile, offset), row_factor(tile, offset));
    }

    var accumulators: array<Accumulator, FRAGMENTS>;
    for (var step = 0u; step < STEPS; step++) {
        put_inputs();
#unroll n CHUNK_LOADS
        if is_load(n * THREADS + thread, TILE_ROWS * STEP_CHUNKS) {
            put_chunk$(n * THREADS + thread, chunks[n]);
        }
#end
        // The branch keeps a compiler from moving these loads down to where they are needed.
        if step + 1u < STEPS {
            chunks = fetch_chunks$(band, tile.expert, step + 1u);
            fetch_inputs(step + 1u);
        }
        workgroupBarrier();
        while is_worker() {
            multiply(&accumulators);
            break;
        }
        workgroupBarrier();
    }

    var all_bases = fetch_bases$(band);
    for (var fragment = 0u; fragment < FRAGMENTS; fragment++) {
        var bases: array<Results, RESULT_TURNS>;
#unroll f FRAGMENTS
        if fragment == f {
            bases = all_bases[f];
        }
        while fragment == f && is_worker() {
            coopStoreT(accumulators[f], &results[subgroup.id * SIDE * SIDE], SIDE);
            break;
        }
#end
        workgroupBarrier();
        write_fragments$(band, tile, fragment, bases);
        workgroupBarrier();
    }
}
#end
