// Prefill flash attention, softmax(Q Kᵀ) V, on cooperative matrices.
//
// A workgroup takes one query head of one query tile, and reads the KV cache a page at a time. Each
// worker subgroup takes one fragment of rows.
//
// Cooperative matrices have no element access, so scores pass through workgroup memory, and so must
// the accumulators whenever they are rescaled. To make that rare, rescaling is lazy: a row keeps
// its old maximum until a score exceeds it by HEADROOM, which f16 probabilities still have room
// for.
//
// The logarithm of a value's scale is added to its score, so that P carries the scale and still
// fits f16. The denominator then takes it out again. Pages whose scales are all 1 skip this.

#include attention
#include coop_matrix

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

const HEADROOM = 8.0;

// `operands` holds keys, values and probabilities. Before the first page, the queries take the
// place of the keys and values.
const STRIDE = OCTETS + 1u;
const VALUES_AT = PAGE_TOKENS * STRIDE;
const PROBABILITIES_AT = 2u * VALUES_AT;
const PROBABILITY_STRIDE = PAGE_TOKENS / 8u + 1u;

// Threads that share a row.
const ROW_LANES = THREADS / QUERY_TILE_ROWS;
const EXCHANGE_STRIDE = QUERY_TILE_ROWS + 4u;

// Scores and accumulators pass through here, as [column][row].
var<workgroup> exchange: array<f32, PAGE_TOKENS * EXCHANGE_STRIDE>;
// The latest iterations in which accumulators had to be rescaled, and in which some scale was not
// 1. The other elements are padding that keeps later arrays aligned for matrix loads.
var<workgroup> marked_iterations: array<atomic<u32>, 32>;
const RESCALED = 0u;
const SCALED = 1u;
// For each position of the page: its key's scale, its value's, and the logarithm of that.
var<workgroup> page_scales: array<vec4<f32>, PAGE_TOKENS>;

// For this thread's row: the query's scale, the lazily updated maximum score, and this thread's
// part of the softmax denominator.
var<private> query_scale: f32;
var<private> row_max: f32;
var<private> denominator: f32;

fn exchange_at(column: u32) -> u32 {
    return column * EXCHANGE_STRIDE + thread % QUERY_TILE_ROWS;
}

// The score of this thread's row at one offset in the page, or LOWEST if that is masked.
fn score_of(offset: u32, seen: vec2<u32>, scaled: bool) -> f32 {
    var score = exchange[exchange_at(offset)];
    if scaled {
        score =
            softcapped_score(score * (query_scale * page_scales[offset].x)) + page_scales[offset].z;
    } else {
        score = softcapped_score(score);
    }
    return select(LOWEST, score, offset >= seen.x && offset < seen.y);
}

// Online softmax over one page: writes the probabilities, and returns the factor by which to
// rescale the row's accumulator.
fn online_softmax(iteration: u32, seen: vec2<u32>, scaled: bool) -> f32 {
    var page_max = LOWEST;
#unroll offset PAGE_TOKENS
    page_max = max(page_max, score_of(offset, seen, scaled));
#end
    var rescale = 1.0;
    if page_max > row_max + HEADROOM {
        // Until a row has seen a position, it has nothing to rescale.
        if row_max > -1e30 {
            atomicStore(&marked_iterations[RESCALED], iteration);
        }
        rescale = exp(row_max - page_max);
        denominator *= rescale;
        row_max = page_max;
    }
    for (var octet = thread / QUERY_TILE_ROWS; octet < PAGE_TOKENS / 8u; octet += ROW_LANES) {
        var probabilities: mat2x4<f32>;
#unroll n 8
        let probability = exp(score_of(8u * octet + n, seen, scaled) - row_max);
        probabilities[n / 4u][n % 4u] = probability;
        if scaled {
            denominator += probability / page_scales[8u * octet + n].y;
        } else {
            denominator += probability;
        }
#end
        let at = PROBABILITIES_AT + thread % QUERY_TILE_ROWS * PROBABILITY_STRIDE + octet;
        put_octet(at, pack_octet(probabilities[0], probabilities[1]));
    }
    return rescale;
}

// Applies the norm and RoPE to the queries, scales each to fit f16, and puts them in `operands`.
// Their octets' largest magnitudes, and then their scales, pass through `exchange`.
fn stage_queries(rows: QueryTile, position: u32, head: u32) {
    var held: array<mat2x4<f32>, QUERY_LOADS>;
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (QUERY_TILE_ROWS * OCTETS);
    let own = min(at / OCTETS, rows.count - 1u);
    let low = rotated0(rows.first + own, position + own, head, at % OCTETS * 2u);
    let high = rotated0(rows.first + own, position + own, head, at % OCTETS * 2u + 1u);
    held[n] = mat2x4(SCALE * low, SCALE * high);
    exchange[at % OCTETS * EXCHANGE_STRIDE + at / OCTETS] = octet_absmax(held[n]);
#end
    workgroupBarrier();
    var largest = 0.0;
#unroll octet OCTET_COUNT
    largest = max(largest, exchange[exchange_at(octet)]);
#end
    query_scale = scale_to_fit(largest);
    workgroupBarrier();
    exchange[exchange_at(thread / QUERY_TILE_ROWS)] = query_scale;
    workgroupBarrier();
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (QUERY_TILE_ROWS * OCTETS);
    put_octet(at / OCTETS * STRIDE + at % OCTETS, pack_scaled(held[n], exchange[at / OCTETS]));
#end
}

fn attend(rows: QueryTile, head: u32) {
    let kv_head = head / (QUERY_HEADS / KV_HEADS);
    let token = token_of(rows.first);
    let line = thread % QUERY_TILE_ROWS;
    let row_lane = thread / QUERY_TILE_ROWS;
    let position = token.position + min(line, rows.count - 1u);
    let first = first_visible(token.position);
    let last = token.position + rows.count - 1u;
    let fragment_rows = subgroup.id * SIDE;

    stage_queries(rows, token.position, head);
    atomicStore(&marked_iterations[RESCALED], 0xffffffffu);
    atomicStore(&marked_iterations[SCALED], 0xffffffffu);
    workgroupBarrier();
    var queries: array<MatrixA, DIM_FRAGMENTS>;
#unroll d DIM_FRAGMENTS
    queries[d] = load_a(fragment_rows % QUERY_TILE_ROWS * STRIDE + d * SIDE / 8u, STRIDE);
#end

    var accumulators: array<Accumulator, DIM_FRAGMENTS>;
    row_max = -1e30;
    denominator = 0.0;
    var scales = vec2(1.0);
    var keys: array<Octet, LOADS>;
    var values: array<Octet, LOADS>;
    // Each iteration computes on the page that the previous one loaded.
    for (var next = first / PAGE_TOKENS; next <= last / PAGE_TOKENS + 1u; next++) {
        workgroupBarrier();
        let start = min(next, last / PAGE_TOKENS) * PAGE_TOKENS;
        let page = page_of(token, start, kv_head);
#unroll n LOADS
        let at = n * THREADS + thread;
        if PAGE_TOKENS * OCTETS % THREADS == 0u || at < PAGE_TOKENS * OCTETS {
            put_octet(at % PAGE_TOKENS * STRIDE + at / PAGE_TOKENS, keys[n]);
            put_octet(VALUES_AT + at / OCTETS * STRIDE + at % OCTETS, values[n]);
        }
#end
        if thread < PAGE_TOKENS {
            page_scales[thread] = vec4(scales, select(log(scales.y), 0.0, scales.y == 1.0), 0.0);
            if any(scales != vec2(1.0)) {
                atomicStore(&marked_iterations[SCALED], next);
            }
        }
        workgroupBarrier();
        scales = scales_at(page, clamp(start + thread % PAGE_TOKENS, first, last));
#unroll n LOADS
        let at = (n * THREADS + thread) % (PAGE_TOKENS * OCTETS);
        keys[n] = key_cache[page].octets[key_at(at, at / PAGE_TOKENS)];
        // A masked value may be NaN, and 0 × NaN is NaN, so read a visible one instead.
        let seen = clamp(start + at / OCTETS, first, last);
        values[n] = value_cache[page].octets[value_at(seen, at % OCTETS)];
#end
        if next == first / PAGE_TOKENS {
            continue;
        }

        while is_worker() {
#unroll p PAGE_FRAGMENTS
            var scores = Accumulator();
#unroll d DIM_FRAGMENTS
            let at = p * SIDE * STRIDE + d * SIDE / 8u;
            scores = coopMultiplyAdd(queries[d], load_transposed(at, STRIDE), scores);
#end
            let corner = p * SIDE * EXCHANGE_STRIDE + fragment_rows;
            coopStore(scores, &exchange[corner], EXCHANGE_STRIDE);
#end
            break;
        }
        workgroupBarrier();

        let page_position = (next - 1u) * PAGE_TOKENS;
        let visible = vec2(first_visible(position), position + 1u);
        let seen = max(visible, vec2(page_position)) - page_position;
        var rescale: f32;
        if query_scale != 1.0 || atomicLoad(&marked_iterations[SCALED]) == next {
            rescale = online_softmax(next, seen, true);
        } else {
            rescale = online_softmax(next, seen, false);
        }
        workgroupBarrier();

        while atomicLoad(&marked_iterations[RESCALED]) == next {
#unroll d DIM_FRAGMENTS
            store_accumulators(accumulators[d]);
            for (var column = row_lane; column < SIDE; column += ROW_LANES) {
                exchange[exchange_at(column)] *= rescale;
            }
            workgroupBarrier();
            accumulators[d] =
                coopLoad<Accumulator>(&exchange[fragment_rows % QUERY_TILE_ROWS], EXCHANGE_STRIDE);
#end
            break;
        }
        while is_worker() {
#unroll p PAGE_FRAGMENTS
            let start = PROBABILITIES_AT + fragment_rows * PROBABILITY_STRIDE + p * SIDE / 8u;
            let probabilities = load_a(start, PROBABILITY_STRIDE);
#unroll d DIM_FRAGMENTS
            let at = VALUES_AT + p * SIDE * STRIDE + d * SIDE / 8u;
            accumulators[d] = coopMultiplyAdd(probabilities, load_b(at, STRIDE), accumulators[d]);
#end
#end
            break;
        }
    }

    workgroupBarrier();
    exchange[exchange_at(row_lane)] = denominator;
    workgroupBarrier();
    let destination = ((rows.first + line) * QUERY_HEADS + head) * QUADS;
    var total = 0.0;
    for (var other = 0u; other < ROW_LANES; other++) {
        total += exchange[exchange_at(other)];
    }
#unroll d DIM_FRAGMENTS
    store_accumulators(accumulators[d]);
    for (var column = row_lane * 4u; column < SIDE && line < rows.count; column += ROW_LANES * 4u) {
        var quad: vec4<f32>;
#unroll n 4
        quad[n] = exchange[exchange_at(column + n)];
#end
        output[destination + (d * SIDE + column) / 4u] = quad / total;
    }
#end
}

// Stores one fragment of every worker's accumulators in `exchange`.
fn store_accumulators(fragment: Accumulator) {
    workgroupBarrier();
    while is_worker() {
        coopStore(fragment, &exchange[subgroup.id * SIDE], EXCHANGE_STRIDE);
        break;
    }
    workgroupBarrier();
}

fn run(group: u32) {
    let index = group / QUERY_HEADS;
    while index < batch.query_tiles + batch.decodes {
        attend(query_tile_of(index), group % QUERY_HEADS);
        break;
    }
}
