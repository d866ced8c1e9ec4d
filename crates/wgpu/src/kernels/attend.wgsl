// Attention for one row and a few query heads that share a key head.
//
// Positions come a tile at a time: each thread scores one, and then takes one octet of several
// values. The fan splits a long context into spans of pages, which merge.wgsl joins. When every
// sequence has one row, this also appends to the cache, and takes the new position from
// workgroup memory.

#include cache
#include reduce

@group(0) @binding(auto) var<storage, read_write> output: array<vec4<f32>>;

// Threads that share an octet.
const LANES = THREADS / OCTETS;

var<workgroup> queries: array<vec4<f32>, SHARED * QUADS>;
var<workgroup> weights: array<f32, SHARED * THREADS>;
// For each position of the tile: its page, and where its value starts there.
var<workgroup> value_starts: array<vec2<u32>, THREADS>;
var<workgroup> lane_sums: array<vec4<f32>, 2u * THREADS>;
#if APPENDS
var<workgroup> own_entries: array<Entry, OCTETS>;
#end

fn scales_of(page: u32, position: u32, is_own: bool) -> vec2<f32> {
    var scales = scales_at(page, position);
#if APPENDS
    if is_own {
        scales = own_entries[0].scales;
    }
#end
    return scales;
}

fn key_of(page: u32, position: u32, octet: u32, is_own: bool) -> mat2x4<f32> {
    var key = key_cache[page].octets[key_at(position, octet)];
#if APPENDS
    if is_own {
        key = own_entries[octet].key;
    }
#end
    return unpack_octet(key);
}

fn value_of(start: vec2<u32>, octet: u32, is_own: bool) -> mat2x4<f32> {
    var value = value_cache[start.x].octets[start.y + octet];
#if APPENDS
    if is_own {
        value = own_entries[octet].value;
    }
#end
    return unpack_octet(value);
}

fn run(group: u32) {
    let span = group % launch.fan;
    let first_head = group / launch.fan * SHARED % QUERY_HEADS;
    let row = group / launch.fan * SHARED / QUERY_HEADS;
    if row >= batch.rows[0] {
        return;
    }
    let key_head = first_head / (QUERY_HEADS / KEY_HEADS);
    let token = token_of(row);
    let first = first_visible(token.position);
    let span_pages = div_ceil(token.position / PAGE_TOKENS - first / PAGE_TOKENS + 1u, launch.fan);
    let start = (first / PAGE_TOKENS + span * span_pages) * PAGE_TOKENS;
    let end = min(start + span_pages * PAGE_TOKENS, token.position + 1u);

    for (var at = thread; at < SHARED * QUADS; at += THREADS) {
        queries[at] = SCALE * rotated0(row, token.position, first_head + at / QUADS, at % QUADS);
    }
#if APPENDS
    // The last threads, since the first are busy with the queries.
    let own_octet = THREADS - 1u - thread;
    var unrounded: Unrounded;
    if own_octet < OCTETS {
        unrounded = new_octet(row, key_head, own_octet);
    }
    workgroupBarrier();
    if own_octet < OCTETS {
        let entry = rounded(unrounded, THREADS - OCTETS);
        own_entries[own_octet] = entry;
        if span == 0u && first_head % (QUERY_HEADS / KEY_HEADS) == 0u {
            append(row, key_head, own_octet, entry);
        }
    }
#end
    workgroupBarrier();

    var tops: array<f32, SHARED>;
    var masses: array<f32, SHARED>;
    var sums: array<mat2x4<f32>, SHARED>;
#unroll h SHARED
    tops[h] = -1e30;
#end
    for (var tile = start; tile < end; tile += THREADS) {
        // A position that is not seen reads one that is, since the others may hold NaN.
        let position = clamp(tile + thread, first, end - 1u);
        let seen = position == tile + thread;
        let page = page_of(token, position, key_head);
        let scales = scales_of(page, position, position == token.position);
        var scores: array<f32, SHARED>;
        for (var first_octet = 0u; seen && first_octet < OCTETS; first_octet += KEY_LOADS) {
#unroll n KEY_LOADS
            let octet = first_octet + n;
            let key = key_of(page, position, octet, position == token.position);
#unroll h SHARED
            let at = h * QUADS + 2u * octet;
            scores[h] += dot(key[0], queries[at]) + dot(key[1], queries[at + 1u]);
#end
#end
        }
#unroll h SHARED
        scores[h] = final_score(scores[h] * scales.x);
        let top = max(tops[h], workgroup_max(select(LOWEST, scores[h], seen)));
        let fade = exp(tops[h] - top);
        let weight = select(0.0, exp(scores[h] - top), seen);
        weights[h * THREADS + thread] = weight * scales.y;
        tops[h] = top;
        masses[h] = masses[h] * fade + weight;
        sums[h] *= fade;
#end
        value_starts[thread] = vec2(page, value_at(position, 0u));
        workgroupBarrier();

        let count = min(end - tile, THREADS);
        for (var lane = thread / OCTETS; lane < count; lane += VALUE_LOADS * LANES) {
#unroll n VALUE_LOADS
            let place = min(lane + n * LANES, THREADS - 1u);
            let is_own = max(tile + place, first) >= token.position;
            let value = value_of(value_starts[place], thread % OCTETS, is_own);
#unroll h SHARED
            sums[h] += value * select(0.0, weights[h * THREADS + place], lane + n * LANES < count);
#end
#end
        }
    }

#unroll h SHARED
    let mass = workgroup_sum(masses[h]);
    lane_sums[2u * thread] = sums[h][0];
    lane_sums[2u * thread + 1u] = sums[h][1];
    workgroupBarrier();
    if thread < QUADS {
        var sum = vec4(0.0);
        for (var lane = 0u; lane < LANES; lane++) {
            sum += lane_sums[lane * QUADS + thread];
        }
        let head = row * QUERY_HEADS + first_head + h;
#if SPLIT
        let at = (head * launch.fan + span) * (QUADS + 1u);
        output[at + thread] = sum;
        if thread == 0u {
            output[at + QUADS] = vec4(tops[h], mass, 0.0, 0.0);
        }
#else
        output[head * QUADS + thread] = sum / mass;
#end
    }
#end
}
