// Decode attention (flash decoding): output = softmax(q Kᵀ) V, by online softmax. Prefill uses it
// too where neither attention_prefill.wgsl nor attention_f32.wgsl applies.
//
// A workgroup takes one row, SHARED_HEADS query heads of one KV head, and one of
// `launch.dynamic_count` KV splits, which attention_merge.wgsl then merges. It walks THREADS
// positions at a time: each thread scores one position, and then accumulates one octet of several
// values.
//
// With WRITES_CACHE (every sequence has one row), it also writes the new key and value to the KV
// cache, and reads them from workgroup memory.
//
// A row's splits depend on its own position alone, for batch invariance. Up to UNSPLIT_CONTEXT
// positions are one split. Otherwise there are at most MAX_SPLITS, of at least THREADS positions.
// Any others stay empty, which changes no bit of the merged result.
//
// Without splits, it may also stage its results for the next GEMM.
//
// With LATENT, a position's latent serves as its key too, and its rotated key adds to the score.

#include attention
#include reduce
#include attention_output
#if STAGES
#include staged_layout
#include stage_results
#end

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

#if LATENT
@group(0) @binding(auto) var<storage> prepared: array<mat2x4<f32>>;
#end

// Threads that share an octet.
const LANES = THREADS / OCTETS;

var<workgroup> queries: array<vec4<f32>, SHARED_HEADS * QUADS>;
var<workgroup> probabilities: array<f32, SHARED_HEADS * THREADS>;
// For each position of the tile: its page, and where its value starts there.
var<workgroup> value_starts: array<vec2<u32>, THREADS>;
var<workgroup> lane_sums: array<vec4<f32>, 2u * THREADS>;
#if WRITES_CACHE
const NEW_OCTETS = OCTETS;
var<workgroup> own_entries: array<Entry, OCTETS>;
#end

fn scales_of(page: u32, position: u32, is_own: bool) -> vec2<f32> {
    var scales = scales_at(page, position);
#if WRITES_CACHE
    if is_own {
        scales = own_entries[0].scales;
    }
#end
    return scales;
}

fn key_of(page: u32, position: u32, octet: u32, is_own: bool) -> mat2x4<f32> {
#if LATENT
    var key = cached_value(page, value_at(position, octet));
#else
    var key = cached_key(page, key_at(position, octet));
#end
#if WRITES_CACHE
    if is_own {
        key = own_entries[octet].key;
    }
#end
    return unpack_octet(key);
}

fn value_of(start: vec2<u32>, octet: u32, is_own: bool) -> mat2x4<f32> {
    var value = cached_value(start.x, start.y + octet);
#if WRITES_CACHE
    if is_own {
        value = own_entries[octet].value;
    }
#end
    return unpack_octet(value);
}

// Where a split's partial result starts. Its row counts from the launch's first.
fn partial_at(own_row: u32, head: u32, split: u32) -> u32 {
    return ((own_row * QUERY_HEADS + head) * launch.dynamic_count + split) * (QUADS + 1u);
}

fn run(group: u32) {
    let split = group % launch.dynamic_count;
    let first_head = group / launch.dynamic_count * SHARED_HEADS % QUERY_HEADS;
    let own_row = group / launch.dynamic_count * SHARED_HEADS / QUERY_HEADS;
    let row = launch.first_row + own_row;
    if row >= row_count() {
        return;
    }
    let kv_head = first_head / (QUERY_HEADS / KV_HEADS);
    let token = token_of_query(row);
    let first = first_visible(token.position);
    let last = last_visible(row, token.position);
    let pages = last / PAGE_TOKENS - first / PAGE_TOKENS + 1u;
    let is_split = SPLIT && last - first >= UNSPLIT_CONTEXT;
    let split_pages = select(pages, max(div_ceil(pages, MAX_SPLITS), THREADS / PAGE_TOKENS), is_split);
    let start = (first / PAGE_TOKENS + split * split_pages) * PAGE_TOKENS;
    let end = min(start + split_pages * PAGE_TOKENS, last + 1u);
#if SPLIT
    if start >= end {
        for (var at = thread; at < SHARED_HEADS * (QUADS + 1u); at += THREADS) {
            let quad = at % (QUADS + 1u);
            output[partial_at(own_row, first_head + at / (QUADS + 1u), split) + quad] =
                vec4(select(0.0, -1e30, quad == QUADS), 0.0, 0.0, 0.0);
        }
        return;
    }
#end

    for (var at = thread; at < SHARED_HEADS * QUADS; at += THREADS) {
        queries[at] = SCALE * rotated0(row, token.position, first_head + at / QUADS, at % QUADS);
    }
#if WRITES_CACHE
    // The last threads do this, since the first are busy with the queries.
    let own_octet = THREADS - 1u - thread;
    var unrounded: Unrounded;
    if own_octet < OCTETS {
        unrounded = new_octet(row, kv_head, own_octet, 0u);
    }
#end
    var query_factors: array<f32, SHARED_HEADS>;
#unroll h SHARED_HEADS
#if QUERY_NORMED
    let squares = squares0(row, first_head + h, min(thread, QUADS - 1u));
    query_factors[h] = norm_factor0(workgroup_sum(select(0.0, squares, thread < QUADS)));
#else
    query_factors[h] = 1.0;
#end
#end
#if WRITES_CACHE
    workgroupBarrier();
    if own_octet < OCTETS {
        let entry = rounded(unrounded, 0u);
        own_entries[own_octet] = entry;
        if split == 0u && first_head % (QUERY_HEADS / KV_HEADS) == 0u {
            write_to_cache(token, kv_head, own_octet, entry);
        }
    }
#end
    workgroupBarrier();

    var row_maxima: array<f32, SHARED_HEADS>;
    var denominators: array<f32, SHARED_HEADS>;
    var accumulators: array<mat2x4<f32>, SHARED_HEADS>;
#unroll h SHARED_HEADS
    row_maxima[h] = -1e30;
#end
    for (var tile = start; tile < end; tile += THREADS) {
        // A masked position reads a visible one instead, since the KV cache may hold NaN there.
        let position = clamp(tile + thread, first, end - 1u);
        let visible = position == tile + thread;
        let page = page_of(token, position, kv_head);
        let scales = scales_of(page, position, position == token.position);
        var scores: array<f32, SHARED_HEADS>;
        for (var first_octet = 0u; visible && first_octet < OCTETS; first_octet += KEY_LOADS) {
#unroll n KEY_LOADS
            let octet = first_octet + n;
            let key = key_of(page, position, octet, position == token.position);
#unroll h SHARED_HEADS
            let at = h * QUADS + 2u * octet;
            scores[h] += dot(key[0], queries[at]) + dot(key[1], queries[at + 1u]);
#end
#end
        }
#if LATENT
        var rotated_scores: array<f32, SHARED_HEADS>;
#unroll octet KEY_OCTETS
        let key = unpack_octet(cached_key(page, key_at(position, octet)));
#unroll h SHARED_HEADS
        let query = prepared[(row * QUERY_HEADS + first_head + h) * KEY_OCTETS + octet];
        rotated_scores[h] += dot(key[0], query[0]) + dot(key[1], query[1]);
#end
#end
#end
#unroll h SHARED_HEADS
#if LATENT
        scores[h] = fma(scores[h], scales.y, rotated_scores[h] * scales.x);
#else
        scores[h] = softcapped_score(scores[h] * query_factors[h] * scales.x);
#end
        let new_max = max(row_maxima[h], workgroup_max(select(LOWEST, scores[h], visible)));
        let rescale = exp(row_maxima[h] - new_max);
        let probability = select(0.0, exp(scores[h] - new_max), visible);
        probabilities[h * THREADS + thread] = probability * scales.y;
        row_maxima[h] = new_max;
        denominators[h] = denominators[h] * rescale + probability;
        accumulators[h] *= rescale;
#end
        value_starts[thread] = vec2(page, value_at(position, 0u));
        workgroupBarrier();

        let count = min(end - tile, THREADS);
        for (var lane = thread / OCTETS; lane < count; lane += VALUE_LOADS * LANES) {
#unroll n VALUE_LOADS
            let offset = min(lane + n * LANES, THREADS - 1u);
            let is_own = max(tile + offset, first) >= token.position;
            let value = value_of(value_starts[offset], thread % OCTETS, is_own);
#unroll h SHARED_HEADS
            accumulators[h] +=
                value * select(0.0, probabilities[h * THREADS + offset], lane + n * LANES < count);
#end
#end
        }
    }

#unroll h SHARED_HEADS
    let denominator = workgroup_sum(denominators[h]);
    lane_sums[2u * thread] = accumulators[h][0];
    lane_sums[2u * thread + 1u] = accumulators[h][1];
    workgroupBarrier();
    if thread < QUADS {
        var sum = vec4(0.0);
        for (var lane = 0u; lane < LANES; lane++) {
            sum += lane_sums[lane * QUADS + thread];
        }
#if SPLIT
        let at = partial_at(own_row, first_head + h, split);
        output[at + thread] = sum;
        if thread == 0u {
            output[at + QUADS] = vec4(row_maxima[h], denominator, 0.0, 0.0);
        }
#else
        let head = row * QUERY_HEADS + first_head + h;
        let factor = softmax_factor(head, row_maxima[h], denominator);
        let result = sum * factor * output_gate(head, thread);
        output[head * QUADS + thread] = result;
#if STAGES
#unroll c 4
        held_results[4u * (h * QUADS + thread) + c] = result[c];
#end
#end
#end
    }
#end
#if STAGES
    workgroupBarrier();
    for (var at = thread; at < RESULT_HALVES; at += THREADS) {
        let half = first_head * QUADS / 4u + at;
        stage_results(at, row, half, next_norm_weights(half));
    }
#end
}
