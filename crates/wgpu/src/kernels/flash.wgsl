// Attention on cooperative matrices, for one head and one run of a sequence's rows. It goes a page
// at a time, and each worker subgroup takes one fragment of rows.
//
// Matrices have no element access, so scores pass through workgroup memory, and so must the sums
// whenever they are rescaled. To make that rare, a row keeps the score that its weights are
// relative to until another passes it by more than f16 has room for.
//
// The logarithm of a value's scale is added to its score, so that the weight carries the scale and
// still fits f16. The mass then takes it out again. Pages whose scales are all 1 skip that work.

#include cache
#include matrices

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

const HEADROOM = 8.0;

// In `operands`: keys, values and weights. Before the first page, queries take the first two.
const STRIDE = OCTETS + 1u;
const VALUES_AT = PAGE_TOKENS * STRIDE;
const WEIGHTS_AT = 2u * VALUES_AT;
const WEIGHT_STRIDE = PAGE_TOKENS / 8u + 1u;

// Threads that share a row.
const SHARERS = THREADS / RUN_ROWS;
const EXCHANGE_STRIDE = RUN_ROWS + 4u;

// By column, then by row.
var<workgroup> exchange: array<f32, PAGE_TOKENS * EXCHANGE_STRIDE>;
// The latest turns on which sums had to be rescaled, and on which some scale was not 1. The other
// elements keep the arrays that follow aligned for matrices.
var<workgroup> marked_turns: array<atomic<u32>, 32>;
const RESCALED = 0u;
const SCALED = 1u;
// For each position of the page: its key's scale, its value's, and the logarithm of that.
var<workgroup> page_scales: array<vec4<f32>, PAGE_TOKENS>;

// This thread's row: its query's scale, the score that its weights are relative to, and this
// thread's part of their sum.
var<private> query_scale: f32;
var<private> top: f32;
var<private> mass: f32;

fn exchange_at(column: u32) -> u32 {
    return column * EXCHANGE_STRIDE + thread % RUN_ROWS;
}

// This thread's row's score for one position of the page, if that is in the range it sees.
fn score_of(place: u32, seen: vec2<u32>, scaled: bool) -> f32 {
    var score = exchange[exchange_at(place)];
    if scaled {
        score = final_score(score * (query_scale * page_scales[place].x)) + page_scales[place].z;
    } else {
        score = final_score(score);
    }
    return select(LOWEST, score, place >= seen.x && place < seen.y);
}

// Online softmax over one page: writes the weights, and returns what multiplies the row's sums.
fn weigh(turn: u32, seen: vec2<u32>, scaled: bool) -> f32 {
    var highest = LOWEST;
#unroll place PAGE_TOKENS
    highest = max(highest, score_of(place, seen, scaled));
#end
    var fade = 1.0;
    if highest > top + HEADROOM {
        // Until a row has seen a position, it has nothing to rescale.
        if top > -1e30 {
            atomicStore(&marked_turns[RESCALED], turn);
        }
        fade = exp(top - highest);
        mass *= fade;
        top = highest;
    }
    for (var octet = thread / RUN_ROWS; octet < PAGE_TOKENS / 8u; octet += SHARERS) {
        var weights: mat2x4<f32>;
#unroll n 8
        let weight = exp(score_of(8u * octet + n, seen, scaled) - top);
        weights[n / 4u][n % 4u] = weight;
        if scaled {
            mass += weight / page_scales[8u * octet + n].y;
        } else {
            mass += weight;
        }
#end
        let at = WEIGHTS_AT + thread % RUN_ROWS * WEIGHT_STRIDE + octet;
        put_octet(at, pack_octet(weights[0], weights[1]));
    }
    return fade;
}

// Rotates the queries, scales each to fit f16, and puts them in `operands`. Their octets' largest
// elements, and then their scales, pass through the exchange.
fn stage_queries(rows: Run, position: u32, head: u32) {
    var held: array<mat2x4<f32>, QUERY_LOADS>;
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (RUN_ROWS * OCTETS);
    let own = min(at / OCTETS, rows.count - 1u);
    let low = rotated0(rows.first + own, position + own, head, at % OCTETS * 2u);
    let high = rotated0(rows.first + own, position + own, head, at % OCTETS * 2u + 1u);
    held[n] = mat2x4(SCALE * low, SCALE * high);
    exchange[at % OCTETS * EXCHANGE_STRIDE + at / OCTETS] = octet_peak(held[n]);
#end
    workgroupBarrier();
    var largest = 0.0;
#unroll octet OCTET_COUNT
    largest = max(largest, exchange[exchange_at(octet)]);
#end
    query_scale = scale_to_fit(largest);
    workgroupBarrier();
    exchange[exchange_at(thread / RUN_ROWS)] = query_scale;
    workgroupBarrier();
#unroll n QUERY_LOADS
    let at = (n * THREADS + thread) % (RUN_ROWS * OCTETS);
    put_octet(at / OCTETS * STRIDE + at % OCTETS, pack_scaled(held[n], exchange[at / OCTETS]));
#end
}

fn attend(rows: Run, head: u32) {
    let key_head = head / (QUERY_HEADS / KEY_HEADS);
    let token = token_of(rows.first);
    let line = thread % RUN_ROWS;
    let sharer = thread / RUN_ROWS;
    let position = token.position + min(line, rows.count - 1u);
    let first = first_visible(token.position);
    let last = token.position + rows.count - 1u;
    let fragment_rows = subgroup.id * SIDE;

    stage_queries(rows, token.position, head);
    atomicStore(&marked_turns[RESCALED], 0xffffffffu);
    atomicStore(&marked_turns[SCALED], 0xffffffffu);
    workgroupBarrier();
    var queries: array<Left, DIM_FRAGMENTS>;
#unroll d DIM_FRAGMENTS
    queries[d] = load_left(fragment_rows % RUN_ROWS * STRIDE + d * SIDE / 8u, STRIDE);
#end

    var sums: array<Sums, DIM_FRAGMENTS>;
    top = -1e30;
    mass = 0.0;
    var scales = vec2(1.0);
    var keys: array<Octet, LOADS>;
    var values: array<Octet, LOADS>;
    // Each turn works on the page that the one before fetched.
    for (var next = first / PAGE_TOKENS; next <= last / PAGE_TOKENS + 1u; next++) {
        workgroupBarrier();
        let start = min(next, last / PAGE_TOKENS) * PAGE_TOKENS;
        let page = page_of(token, start, key_head);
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
                atomicStore(&marked_turns[SCALED], next);
            }
        }
        workgroupBarrier();
        scales = scales_at(page, clamp(start + thread % PAGE_TOKENS, first, last));
#unroll n LOADS
        let at = (n * THREADS + thread) % (PAGE_TOKENS * OCTETS);
        keys[n] = key_cache[page].octets[key_at(at, at / PAGE_TOKENS)];
        // A value that no row sees may be NaN, which a weight of 0 would not hide.
        let seen = clamp(start + at / OCTETS, first, last);
        values[n] = value_cache[page].octets[value_at(seen, at % OCTETS)];
#end
        if next == first / PAGE_TOKENS {
            continue;
        }

        while is_worker() {
#unroll p PAGE_FRAGMENTS
            var scores = Sums();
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
        var fade: f32;
        if query_scale != 1.0 || atomicLoad(&marked_turns[SCALED]) == next {
            fade = weigh(next, seen, true);
        } else {
            fade = weigh(next, seen, false);
        }
        workgroupBarrier();

        while atomicLoad(&marked_turns[RESCALED]) == next {
#unroll d DIM_FRAGMENTS
            store_sums(sums[d]);
            for (var column = sharer; column < SIDE; column += SHARERS) {
                exchange[exchange_at(column)] *= fade;
            }
            workgroupBarrier();
            sums[d] = coopLoad<Sums>(&exchange[fragment_rows % RUN_ROWS], EXCHANGE_STRIDE);
#end
            break;
        }
        while is_worker() {
#unroll p PAGE_FRAGMENTS
            let start = WEIGHTS_AT + fragment_rows * WEIGHT_STRIDE + p * SIDE / 8u;
            let weights = load_left(start, WEIGHT_STRIDE);
#unroll d DIM_FRAGMENTS
            let at = VALUES_AT + p * SIDE * STRIDE + d * SIDE / 8u;
            sums[d] = coopMultiplyAdd(weights, load_right(at, STRIDE), sums[d]);
#end
#end
            break;
        }
    }

    workgroupBarrier();
    exchange[exchange_at(sharer)] = mass;
    workgroupBarrier();
    let destination = ((rows.first + line) * QUERY_HEADS + head) * QUADS;
    var total = 0.0;
    for (var other = 0u; other < SHARERS; other++) {
        total += exchange[exchange_at(other)];
    }
#unroll d DIM_FRAGMENTS
    store_sums(sums[d]);
    for (var column = sharer * 4u; column < SIDE && line < rows.count; column += SHARERS * 4u) {
        var quad: vec4<f32>;
#unroll n 4
        quad[n] = exchange[exchange_at(column + n)];
#end
        output[destination + (d * SIDE + column) / 4u] = quad / total;
    }
#end
}

// Puts one fragment of every worker's sums into the exchange.
fn store_sums(fragment: Sums) {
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
        attend(run_of(index), group % QUERY_HEADS);
        break;
    }
}
