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
// for. A block's probabilities are written on that assumption, and written again if it fails.
//
// The logarithm of a value's scale is added to its score, so that P carries the scale and still
// fits f16. The denominator then takes it out again. Blocks whose scales are all 1 skip this.
//
// With LATENT, the values serve as the keys of the parts. The first part's workers also multiply the
// rotated queries and keys, which gives one more partial score with scales of its own.

#include attention
#include attention_output
#include coop_matrix
#include prefill_queries
#include prefill_softmax

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

const HEADROOM = 8.0;

// `operands` holds keys, values and probabilities. Before the first block, the queries pass through
// it, in QUERY_ROUNDS.
const ROUND_OCTETS = OCTETS / QUERY_ROUNDS;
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
// The latest blocks in which accumulators had to be rescaled, and in which some scale was not
// 1. The other elements are padding that keeps later arrays aligned for matrix loads.
var<workgroup> marked_blocks: array<atomic<u32>, 32>;
const RESCALED = 0u;
const SCALED = 1u;
// For each position of the block: its key's scale, its value's, and the logarithm of that.
var<workgroup> block_scales: array<vec4<f32>, BLOCK_KEYS>;

// For this thread's row: the query's scale, and the lazily updated maximum score.
var<private> query_scale: f32;
var<private> row_max: f32;

// What this thread has prefetched of the next block.
var<private> next_keys: array<Octet, KEY_LOADS>;
var<private> next_values: array<Octet, LOADS>;
var<private> next_scales: vec2<f32>;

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

// Loads this thread's part of a block. Only the positions from `first` to `last` are visible.
fn fetch_block(page: u32, block: u32, first: u32, last: u32) {
    let start = block * BLOCK_KEYS;
    next_scales = scales_at(page, clamp(start + thread % BLOCK_KEYS, first, last));
#unroll n KEY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_KEYS * KEY_OCTETS);
    next_keys[n] = cached_key(page, key_at(start + at % BLOCK_KEYS, at / BLOCK_KEYS));
#end
#unroll n LOADS
    let at = (n * THREADS + thread) % (BLOCK_KEYS * OCTETS);
    // A masked value may be NaN, and 0 × NaN is NaN, so read a visible one instead.
    let seen = clamp(start + at / OCTETS, first, last);
    next_values[n] = cached_value(page, value_at(seen, at % OCTETS));
#end
}

fn put_block(block: u32) {
#unroll n KEY_LOADS
    let at = n * THREADS + thread;
    if BLOCK_KEYS * KEY_OCTETS % THREADS == 0u || at < BLOCK_KEYS * KEY_OCTETS {
        put_octet(at % BLOCK_KEYS * KEY_STRIDE + at / BLOCK_KEYS, halves_of(next_keys[n]));
    }
#end
#unroll n LOADS
    let at = n * THREADS + thread;
    if BLOCK_KEYS * OCTETS % THREADS == 0u || at < BLOCK_KEYS * OCTETS {
        put_octet(VALUES_AT + at / OCTETS * STRIDE + at % OCTETS, halves_of(next_values[n]));
    }
#end
    if thread < BLOCK_KEYS {
        let logarithm = select(log(next_scales.y), 0.0, next_scales.y == 1.0);
        block_scales[thread] = vec4(next_scales, logarithm, 0.0);
        if any(next_scales != vec2(1.0)) {
            atomicStore(&marked_blocks[SCALED], block);
        }
    }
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
    let first_block = first / BLOCK_KEYS;
    let last_block = last / BLOCK_KEYS;

    fetch_block(page_of(token, first, kv_head), first_block, first, last);
    // Pages are looked up a block further ahead, so that no load waits for another.
    var next_page = whole_page_of(token, min(first_block + 1u, last_block) * BLOCK_KEYS);
    let octets = query_octets(rows, head);
    atomicStore(&marked_blocks[RESCALED], 0xffffffffu);
    atomicStore(&marked_blocks[SCALED], 0xffffffffu);
    var queries: array<MatrixA, DIM_FRAGMENTS>;
#unroll turn QUERY_ROUNDS
    workgroupBarrier();
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (BLOCK_ROWS * OCTETS);
    if at % OCTETS / ROUND_OCTETS == turn {
        put_octet(at / OCTETS * (ROUND_OCTETS + 1u) + at % ROUND_OCTETS, octets[n]);
    }
#end
    workgroupBarrier();
#unroll d ROUND_FRAGMENTS
    let at = worker_row() * (ROUND_OCTETS + 1u) + part_at + d * SIDE / 8u;
    queries[turn * ROUND_FRAGMENTS + d] = load_a(at, ROUND_OCTETS + 1u);
#end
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
    // This thread's part of its row's softmax denominator.
    var denominator = 0.0;
    for (var block = first_block; block <= last_block; block++) {
        workgroupBarrier();
        put_block(block);
        fetch_block(next_page * KV_HEADS + kv_head, min(block + 1u, last_block), first, last);
        next_page = whole_page_of(token, min(block + 2u, last_block) * BLOCK_KEYS);
        workgroupBarrier();

        while is_worker() {
            var scores: array<Accumulator, KEY_FRAGMENTS>;
#unroll p KEY_FRAGMENTS
            scores[p] = Accumulator();
#end
#unroll d DIM_FRAGMENTS
#unroll p KEY_FRAGMENTS
            let at = select(0u, VALUES_AT, LATENT) + p * SIDE * STRIDE + part_at + d * SIDE / 8u;
            scores[p] = coopMultiplyAdd(queries[d], load_transposed(at, STRIDE), scores[p]);
#end
#end
#unroll p KEY_FRAGMENTS
            let corner = (worker_part() * BLOCK_KEYS + p * SIDE) * EXCHANGE_STRIDE + worker_row();
            coopStore(scores[p], &exchange[corner], EXCHANGE_STRIDE);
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

        let seen = max(visible, vec2(block * BLOCK_KEYS)) - block * BLOCK_KEYS;
        let is_masked = seen.x > 0u || seen.y < BLOCK_KEYS;
        let is_scaled = (query_scale != 1.0) | (atomicLoad(&marked_blocks[SCALED]) == block);
        var sum: f32;
        // Which call a row takes depends on its neighbours, so all must give the same bits. With a
        // softcap they might not: a compiler may fuse its product with the subtraction after it.
        if is_masked | is_scaled | SOFTCAPPED {
            sum = put_probabilities(block, seen, true);
        } else {
            sum = put_probabilities(block, seen, false);
        }
        workgroupBarrier();

        while atomicLoad(&marked_blocks[RESCALED]) == block {
            let rescale = raise_maximum(seen);
            denominator *= rescale;
            sum = put_probabilities(block, seen, true);
            workgroupBarrier();
            // The accumulators are still 0 in the first block.
            while block > first_block {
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
            break;
        }
        denominator += sum;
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
