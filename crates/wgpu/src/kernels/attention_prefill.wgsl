// Prefill flash attention, softmax(Q Kᵀ) V, on cooperative matrices.
//
// A workgroup takes one query head of BLOCK_ROWS rows of a query tile, and reads the KV cache in
// blocks of BLOCK_KEYS positions, which are a page or part of one. Each worker subgroup takes one
// fragment of rows. A wide head would not fit in a worker's registers, so it is cut into DIM_PARTS
// parts. A worker then has the queries and accumulators of one part, and the parts' scores are
// added.
//
// Cooperative matrices have no element access, so scores pass through workgroup memory, and so must
// the accumulators whenever they are rescaled. To make that rare, rescaling is lazy: a row keeps
// its old maximum until a score exceeds it by HEADROOM, which f16 probabilities still have room
// for.
//
// The logarithm of a value's scale is added to its score, so that P carries the scale and still
// fits f16. The denominator then takes it out again. Blocks whose scales are all 1 skip this.
//
// With LATENT, the values serve as the keys of the parts. The first part's workers also multiply the
// rotated queries and keys, which gives one more partial score with scales of its own.

#include attention
#include attention_output
#include coop_matrix

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

const HEADROOM = 8.0;

// `operands` holds keys, values and probabilities. Before the first block, it holds the queries.
const STRIDE = OCTETS + 1u;
const KEY_STRIDE = KEY_OCTETS + 1u;
const VALUES_AT = BLOCK_KEYS * KEY_STRIDE;
const PROBABILITIES_AT = VALUES_AT + BLOCK_KEYS * STRIDE;
const PROBABILITY_STRIDE = BLOCK_KEYS / 8u + 1u;

// Threads that share a row.
const ROW_LANES = THREADS / BLOCK_ROWS;
const EXCHANGE_STRIDE = BLOCK_ROWS + 4u;
const ROW_FRAGMENTS = BLOCK_ROWS / SIDE;
const PART_OCTETS = OCTETS / DIM_PARTS;

// Scores and accumulators pass through here, as [column][row].
var<workgroup> exchange: array<f32, EXCHANGE_COLUMNS * EXCHANGE_STRIDE>;
// The latest iterations in which accumulators had to be rescaled, and in which some scale was not
// 1. The other elements are padding that keeps later arrays aligned for matrix loads.
var<workgroup> marked_iterations: array<atomic<u32>, 32>;
const RESCALED = 0u;
const SCALED = 1u;
// For each position of the block: its key's scale, its value's, and the logarithm of that.
var<workgroup> block_scales: array<vec4<f32>, BLOCK_KEYS>;

// For this thread's row: the query's scale, the lazily updated maximum score, and this thread's
// part of the softmax denominator.
var<private> query_scale: f32;
var<private> row_max: f32;
var<private> denominator: f32;

#if LATENT
@group(0) @binding(auto) var<storage> prepared: array<mat2x4<f32>>;

var<private> rotated_query_scale: f32;

// Scales the rotated queries to fit f16, and puts them in `operands`.
fn stage_rotated_queries(row: u32, head: u32) {
    let start = (row * QUERY_HEADS + head) * KEY_OCTETS;
    var largest = 0.0;
#unroll octet KEY_OCTETS
    largest = max(largest, octet_absmax(prepared[start + octet]));
#end
    rotated_query_scale = f16_scale(largest);
    for (var octet = thread / BLOCK_ROWS; octet < KEY_OCTETS; octet += ROW_LANES) {
        let halves = scaled_halves(prepared[start + octet], rotated_query_scale);
        put_octet(thread % BLOCK_ROWS * KEY_STRIDE + octet, halves);
    }
}
#end

fn halves_of(octet: Octet) -> vec4<u32> {
#if CACHE_INT8
    // With 0x64 as its high byte, a byte is the f16 1024 + byte.
    let biased = ((octet.xxyy >> vec4(0u, 8u, 0u, 8u)) & vec4(0x00ff00ffu)) | vec4(0x64006400u);
    var halves: vec4<u32>;
#unroll w 4
    halves[w] = as_word(as_halves(biased[w]) - f16(1024 + 128));
#end
    return halves;
#else
    return octet;
#end
}

fn exchange_at(column: u32) -> u32 {
    return column * EXCHANGE_STRIDE + thread % BLOCK_ROWS;
}

// The first row of this worker's fragment, and its part of the head.
fn worker_row() -> u32 {
    return subgroup.id % ROW_FRAGMENTS * SIDE;
}

fn worker_part() -> u32 {
    return subgroup.id / ROW_FRAGMENTS % DIM_PARTS;
}

// Where in `exchange` this worker's fragment of accumulators goes. The parts lie side by side.
fn accumulators_at() -> u32 {
    return worker_part() * SIDE * EXCHANGE_STRIDE + worker_row();
}

// Adds the scores of all parts of the head to those of the first.
fn add_partial_scores() {
    for (var offset = thread / BLOCK_ROWS; offset < BLOCK_KEYS; offset += ROW_LANES) {
        var score = 0.0;
#unroll part DIM_PARTS
        score += exchange[exchange_at(part * BLOCK_KEYS + offset)];
#end
#if LATENT
        let scales = vec2(rotated_query_scale, query_scale) * block_scales[offset].xy;
        score = fma(score, scales.y, exchange[exchange_at(DIM_PARTS * BLOCK_KEYS + offset)] * scales.x);
#end
        exchange[exchange_at(offset)] = score;
    }
    workgroupBarrier();
}

// The score of this thread's row at one offset in the block, or LOWEST if that is masked. Unless
// `general`, the row sees the whole block and all scales are 1.
fn score_of(offset: u32, seen: vec2<u32>, general: bool) -> f32 {
    let product = exchange[exchange_at(offset)];
    if !general {
        return softcapped_score(product);
    }
    let scales = block_scales[offset];
    let score = softcapped_score(product * select(query_scale * scales.x, 1.0, LATENT)) + scales.z;
    return select(LOWEST, score, offset >= seen.x && offset < seen.y);
}

// Online softmax over one block: writes the probabilities, and returns the factor by which to
// rescale the row's accumulator.
fn online_softmax(iteration: u32, seen: vec2<u32>, general: bool) -> f32 {
    var block_max = LOWEST;
#unroll offset BLOCK_KEYS
    block_max = max(block_max, score_of(offset, seen, general));
#end
    var rescale = 1.0;
    if block_max > row_max + HEADROOM {
        // Until a row has seen a position, it has nothing to rescale.
        if row_max > -1e30 {
            atomicStore(&marked_iterations[RESCALED], iteration);
        }
        rescale = exp(row_max - block_max);
        denominator *= rescale;
        row_max = block_max;
    }
    for (var octet = thread / BLOCK_ROWS; octet < BLOCK_KEYS / 8u; octet += ROW_LANES) {
        var probabilities: mat2x4<f32>;
#unroll n 8
        let probability = exp(score_of(8u * octet + n, seen, general) - row_max);
        probabilities[n / 4u][n % 4u] = probability;
        if general {
            denominator += probability / block_scales[8u * octet + n].y;
        } else {
            denominator += probability;
        }
#end
        let at = PROBABILITIES_AT + thread % BLOCK_ROWS * PROBABILITY_STRIDE + octet;
        put_octet(at, vec4(narrow(probabilities[0]), narrow(probabilities[1])));
    }
    return rescale;
}

// Applies the norm and RoPE to the queries, scales each to fit f16, and puts them in `operands`.
// What each octet adds to its row's norm and scale, and then the row's factor, pass through
// `exchange`.
fn stage_queries(rows: QueryTile, head: u32) {
    var held: array<mat2x4<f32>, QUERY_LOADS>;
    var squares: array<f32, QUERY_LOADS>;
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    let own = min(at / OCTETS, rows.count - 1u);
    let row = rows.first + own;
    let quad = at % OCTETS * 2u;
    let low = rotated0(row, rows.position + own, head, quad);
    let high = rotated0(row, rows.position + own, head, quad + 1u);
    held[n] = mat2x4(SCALE * low, SCALE * high);
    squares[n] = squares0(row, head, quad) + squares0(row, head, quad + 1u);
    exchange[at % OCTETS * EXCHANGE_STRIDE + at / OCTETS] = octet_absmax(held[n]);
#end
    workgroupBarrier();
    var largest = 0.0;
#unroll octet OCTET_COUNT
    largest = max(largest, exchange[exchange_at(octet)]);
#end
    workgroupBarrier();
    var row_squares = 0.0;
#if QUERY_NORMED
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    exchange[at % OCTETS * EXCHANGE_STRIDE + at / OCTETS] = squares[n];
#end
    workgroupBarrier();
#unroll octet OCTET_COUNT
    row_squares += exchange[exchange_at(octet)];
#end
    workgroupBarrier();
#end
    let factor = norm_factor0(row_squares);
    query_scale = f16_scale(factor * largest);
    if thread < BLOCK_ROWS {
        exchange[exchange_at(0u)] = query_scale;
        exchange[exchange_at(1u)] = factor;
    }
    workgroupBarrier();
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    let normed = held[n] * exchange[EXCHANGE_STRIDE + at / OCTETS];
    put_octet(at / OCTETS * STRIDE + at % OCTETS, scaled_halves(normed, exchange[at / OCTETS]));
#end
}

fn attend(rows: QueryTile, head: u32) {
    let kv_head = head / (QUERY_HEADS / KV_HEADS);
    let token = token_of(rows.first);
    let line = thread % BLOCK_ROWS;
    let row_lane = thread / BLOCK_ROWS;
    let own = min(line, rows.count - 1u);
    let position = token.position + own;
    let visible = vec2(first_visible(position), last_visible(rows.first + own, position) + 1u);
    let first = first_visible(token.position);
    let last = last_visible_to(rows);
    let part_at = worker_part() * PART_OCTETS;

    stage_queries(rows, head);
    atomicStore(&marked_iterations[RESCALED], 0xffffffffu);
    atomicStore(&marked_iterations[SCALED], 0xffffffffu);
    workgroupBarrier();
    var queries: array<MatrixA, DIM_FRAGMENTS>;
#unroll d DIM_FRAGMENTS
    queries[d] = load_a(worker_row() * STRIDE + part_at + d * SIDE / 8u, STRIDE);
#end
#if LATENT
    workgroupBarrier();
    stage_rotated_queries(rows.first + own, head);
    workgroupBarrier();
    var rotated_queries: array<MatrixA, ROTATED_FRAGMENTS>;
#unroll d ROTATED_FRAGMENTS
    rotated_queries[d] = load_a(worker_row() * KEY_STRIDE + d * SIDE / 8u, KEY_STRIDE);
#end
#end

    var accumulators: array<Accumulator, DIM_FRAGMENTS>;
    row_max = -1e30;
    denominator = 0.0;
    var scales = vec2(1.0);
    var keys: array<Octet, KEY_LOADS>;
    var values: array<Octet, LOADS>;
    // Each iteration computes on the block that the previous one loaded.
    for (var next = first / BLOCK_KEYS; next <= last / BLOCK_KEYS + 1u; next++) {
        workgroupBarrier();
        let start = min(next, last / BLOCK_KEYS) * BLOCK_KEYS;
        let page = page_of(token, start, kv_head);
#unroll n KEY_LOADS
        let at = n * THREADS + thread;
        if BLOCK_KEYS * KEY_OCTETS % THREADS == 0u || at < BLOCK_KEYS * KEY_OCTETS {
            put_octet(at % BLOCK_KEYS * KEY_STRIDE + at / BLOCK_KEYS, halves_of(keys[n]));
        }
#end
#unroll n LOADS
        let at = n * THREADS + thread;
        if BLOCK_KEYS * OCTETS % THREADS == 0u || at < BLOCK_KEYS * OCTETS {
            put_octet(VALUES_AT + at / OCTETS * STRIDE + at % OCTETS, halves_of(values[n]));
        }
#end
        if thread < BLOCK_KEYS {
            block_scales[thread] = vec4(scales, select(log(scales.y), 0.0, scales.y == 1.0), 0.0);
            if any(scales != vec2(1.0)) {
                atomicStore(&marked_iterations[SCALED], next);
            }
        }
        workgroupBarrier();
        scales = scales_at(page, clamp(start + thread % BLOCK_KEYS, first, last));
#unroll n KEY_LOADS
        let at = (n * THREADS + thread) % (BLOCK_KEYS * KEY_OCTETS);
        keys[n] = cached_key(page, key_at(start + at % BLOCK_KEYS, at / BLOCK_KEYS));
#end
#unroll n LOADS
        let at = (n * THREADS + thread) % (BLOCK_KEYS * OCTETS);
        // A masked value may be NaN, and 0 × NaN is NaN, so read a visible one instead.
        let seen = clamp(start + at / OCTETS, first, last);
        values[n] = cached_value(page, value_at(seen, at % OCTETS));
#end
        if next == first / BLOCK_KEYS {
            continue;
        }

        while is_worker() {
#unroll p KEY_FRAGMENTS
            var scores = Accumulator();
#unroll d DIM_FRAGMENTS
            let at = select(0u, VALUES_AT, LATENT) + p * SIDE * STRIDE + part_at + d * SIDE / 8u;
            scores = coopMultiplyAdd(queries[d], load_transposed(at, STRIDE), scores);
#end
            let corner = (worker_part() * BLOCK_KEYS + p * SIDE) * EXCHANGE_STRIDE + worker_row();
            coopStore(scores, &exchange[corner], EXCHANGE_STRIDE);
#end
            break;
        }
#if LATENT
        while is_worker() && worker_part() == 0u {
#unroll p KEY_FRAGMENTS
            var scores = Accumulator();
#unroll d ROTATED_FRAGMENTS
            let rotated_keys = load_transposed(p * SIDE * KEY_STRIDE + d * SIDE / 8u, KEY_STRIDE);
            scores = coopMultiplyAdd(rotated_queries[d], rotated_keys, scores);
#end
            let corner = (DIM_PARTS * BLOCK_KEYS + p * SIDE) * EXCHANGE_STRIDE + worker_row();
            coopStore(scores, &exchange[corner], EXCHANGE_STRIDE);
#end
            break;
        }
#end
        workgroupBarrier();
#if IN_PARTS
        add_partial_scores();
#end

        let block_position = (next - 1u) * BLOCK_KEYS;
        let seen = max(visible, vec2(block_position)) - block_position;
        let is_masked = seen.x > 0u || seen.y < BLOCK_KEYS;
        var rescale: f32;
        let is_scaled = query_scale != 1.0 || atomicLoad(&marked_iterations[SCALED]) == next;
        // Which call a row takes depends on its neighbours, so both must give the same bits. With a
        // softcap they might not: a compiler may fuse its product with the subtraction after it.
        if is_masked || is_scaled || SOFTCAPPED {
            rescale = online_softmax(next, seen, true);
        } else {
            rescale = online_softmax(next, seen, false);
        }
        workgroupBarrier();

        while atomicLoad(&marked_iterations[RESCALED]) == next {
#unroll d DIM_FRAGMENTS
            store_accumulators(accumulators[d]);
            for (var column = row_lane; column < DIM_PARTS * SIDE; column += ROW_LANES) {
                exchange[exchange_at(column)] *= rescale;
            }
            workgroupBarrier();
            accumulators[d] = coopLoad<Accumulator>(&exchange[accumulators_at()], EXCHANGE_STRIDE);
#end
            break;
        }
        while is_worker() {
#unroll p KEY_FRAGMENTS
            let start = PROBABILITIES_AT + worker_row() * PROBABILITY_STRIDE + p * SIDE / 8u;
            let probabilities = load_a(start, PROBABILITY_STRIDE);
#unroll d DIM_FRAGMENTS
            let at = VALUES_AT + p * SIDE * STRIDE + part_at + d * SIDE / 8u;
            accumulators[d] = coopMultiplyAdd(probabilities, load_b(at, STRIDE), accumulators[d]);
#end
#end
            break;
        }
    }

    workgroupBarrier();
    exchange[exchange_at(row_lane)] = denominator;
    workgroupBarrier();
    var total = 0.0;
    for (var other = 0u; other < ROW_LANES; other++) {
        total += exchange[exchange_at(other)];
    }
    let own_head = (rows.first + line) * QUERY_HEADS + head;
    let factor = softmax_factor(own_head, row_max, total);
#unroll d DIM_FRAGMENTS
    store_accumulators(accumulators[d]);
    let columns = select(0u, DIM_PARTS * SIDE, line < rows.count);
    for (var column = row_lane * 4u; column < columns; column += ROW_LANES * 4u) {
        var sums: vec4<f32>;
#unroll n 4
        sums[n] = exchange[exchange_at(column + n)];
#end
        let quad = column / SIDE * 2u * PART_OCTETS + (d * SIDE + column % SIDE) / 4u;
        output[own_head * QUADS + quad] = sums * factor * output_gate(own_head, quad);
    }
#end
}

// Stores one fragment of every worker's accumulators in `exchange`.
fn store_accumulators(fragment: Accumulator) {
    workgroupBarrier();
    while is_worker() {
        coopStore(fragment, &exchange[accumulators_at()], EXCHANGE_STRIDE);
        break;
    }
    workgroupBarrier();
}

#include query_blocks
