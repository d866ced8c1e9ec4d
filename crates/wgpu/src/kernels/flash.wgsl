// Attention on cooperative matrices, for one head and one run of a sequence's rows. It goes a page
// at a time, and each worker subgroup takes one fragment of rows.
//
// Matrices have no element access, so scores pass through workgroup memory, and so must the sums
// whenever they are rescaled. To make that rare, a row keeps the score that its weights are
// relative to until another passes it by more than f16 has room for.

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
// Only the first counts. The others keep the arrays that follow aligned for matrices.
var<workgroup> rescaled_page: array<atomic<u32>, 32>;

fn exchange_at(column: u32) -> u32 {
    return column * EXCHANGE_STRIDE + thread % RUN_ROWS;
}

// This thread's row's score for one position of the page, if that is in the range it sees.
fn score_of(place: u32, seen: vec2<u32>) -> f32 {
    let score = final_score(exchange[exchange_at(place)]);
    return select(LOWEST, score, place >= seen.x && place < seen.y);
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

    for (var at = thread; at < RUN_ROWS * OCTETS; at += THREADS) {
        let own = min(at / OCTETS, rows.count - 1u);
        let low = rotated0(rows.first + own, token.position + own, head, at % OCTETS * 2u);
        let high = rotated0(rows.first + own, token.position + own, head, at % OCTETS * 2u + 1u);
        put_octet(at / OCTETS * STRIDE + at % OCTETS, pack_octet(SCALE * low, SCALE * high));
    }
    atomicStore(&rescaled_page[0], 0xffffffffu);
    workgroupBarrier();
    var queries: array<Left, DIM_FRAGMENTS>;
#unroll d DIM_FRAGMENTS
    queries[d] = load_left(fragment_rows % RUN_ROWS * STRIDE + d * SIDE / 8u, STRIDE);
#end

    var sums: array<Sums, DIM_FRAGMENTS>;
    var top = -1e30;
    var mass = 0.0;
    var keys: array<Octet, LOADS>;
    var values: array<Octet, LOADS>;
    // Each turn works on the page that the one before fetched.
    for (var next = first / PAGE_TOKENS; next <= last / PAGE_TOKENS + 1u; next++) {
        workgroupBarrier();
        let start = min(next, last / PAGE_TOKENS) * PAGE_TOKENS;
        let page = page_start(token, start, key_head);
#unroll n LOADS
        let at = n * THREADS + thread;
        if PAGE_TOKENS * OCTETS % THREADS == 0u || at < PAGE_TOKENS * OCTETS {
            put_octet(at % PAGE_TOKENS * STRIDE + at / PAGE_TOKENS, keys[n]);
            put_octet(VALUES_AT + at / OCTETS * STRIDE + at % OCTETS, values[n]);
        }
#end
        workgroupBarrier();
#unroll n LOADS
        let at = (n * THREADS + thread) % (PAGE_TOKENS * OCTETS);
        keys[n] = key_cache[key_at(page, at, at / PAGE_TOKENS)];
        // A value that no row sees may be NaN, which a weight of 0 would not hide.
        let seen = clamp(start + at / OCTETS, first, last);
        values[n] = value_cache[value_at(page, seen, at % OCTETS)];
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
        var highest = LOWEST;
#unroll place PAGE_TOKENS
        highest = max(highest, score_of(place, seen));
#end
        var fade = 1.0;
        if highest > top + HEADROOM {
            // Until a row has seen a position, it has nothing to rescale.
            if top > -1e30 {
                atomicStore(&rescaled_page[0], next);
            }
            fade = exp(top - highest);
            mass *= fade;
            top = highest;
        }
        for (var octet = sharer; octet < PAGE_TOKENS / 8u; octet += SHARERS) {
            var weights: mat2x4<f32>;
#unroll n 8
            weights[n / 4u][n % 4u] = exp(score_of(8u * octet + n, seen) - top);
#end
            mass += dot(weights[0] + weights[1], vec4(1.0));
            let at = WEIGHTS_AT + line * WEIGHT_STRIDE + octet;
            put_octet(at, pack_octet(weights[0], weights[1]));
        }
        workgroupBarrier();

        while atomicLoad(&rescaled_page[0]) == next {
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

// The fan is the most runs that there can be. Later ones see more, so they start first.
fn run(group: u32) {
    let index = launch.fan - 1u - group / QUERY_HEADS;
    while index < batch.runs {
        attend(run_of(index), group % QUERY_HEADS);
        break;
    }
}
