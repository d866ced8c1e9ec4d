// Head norms, rotation and the paged cache, in octets: eight elements of a head.
//
// Within a page and a head, keys are ordered by octet and then by position, and values the other
// way round. That is how neighbouring threads read them. In an f16 cache they are followed by each
// position's scale: the power of two that its key or value was divided by, to fit f16's range.

#include batch

const QUADS = DIM / 4u;
const OCTETS = DIM / 8u;

#if HALVES
alias Octet = vec4<u32>;

fn pack_octet(low: vec4<f32>, high: vec4<f32>) -> Octet {
    return vec4(narrow(low), narrow(high));
}

fn unpack_octet(octet: Octet) -> mat2x4<f32> {
    return mat2x4(widen(octet.xy), widen(octet.zw));
}
#else
alias Octet = mat2x4<f32>;

fn pack_octet(low: vec4<f32>, high: vec4<f32>) -> Octet {
    return mat2x4(low, high);
}

fn unpack_octet(octet: Octet) -> mat2x4<f32> {
    return octet;
}
#end

// One head's part of a page.
struct Page {
    octets: array<Octet, PAGE_TOKENS * OCTETS>,
#if HALVES
    scales: array<f32, PAGE_TOKENS>,
#end
}

@group(0) @binding(auto) var<storage, read_write> key_cache: array<Page>;
@group(0) @binding(auto) var<storage, read_write> value_cache: array<Page>;
@group(0) @binding(auto) var<storage> frequencies: array<vec4<f32>>;

fn first_visible(position: u32) -> u32 {
    return select(0u, max(position + 1u, WINDOW) - WINDOW, WINDOW > 0u);
}

// The index of one head's part of the page with this position.
fn page_of(token: Token, position: u32, head: u32) -> u32 {
    let table = token.tables_at + STATE_GROUP * token.table_length;
    return batch_word(table + position / PAGE_TOKENS) * KEY_HEADS + head;
}

fn key_at(position: u32, octet: u32) -> u32 {
    return octet * PAGE_TOKENS + position % PAGE_TOKENS;
}

fn value_at(position: u32, octet: u32) -> u32 {
    return position % PAGE_TOKENS * OCTETS + octet;
}

// The scales of a position's key and value.
fn scales_at(page: u32, position: u32) -> vec2<f32> {
#if HALVES
    let at = position % PAGE_TOKENS;
    return vec2(key_cache[page].scales[at], value_cache[page].scales[at]);
#else
    return vec2(1.0);
#end
}

fn octet_peak(octet: mat2x4<f32>) -> f32 {
    return max(peak(octet[0]), peak(octet[1]));
}

// The power of two nearest to 1 that a head with this largest element must be divided by.
fn scale_to_fit(largest: f32) -> f32 {
#if HALVES
    let biased = bitcast<u32>(largest) >> 23u;
    let scale = 127u + biased - clamp(biased, MIN_BIASED_EXPONENT, MAX_BIASED_EXPONENT);
    return select(bitcast<f32>(max(scale, 127u - MAX_BOOST) << 23u), 1.0, biased == 0u);
#else
    return 1.0;
#end
}

// Divides an octet by a power of two, exactly, and rounds it.
fn pack_scaled(octet: mat2x4<f32>, scale: f32) -> Octet {
    let factor = bitcast<f32>((254u << 23u) - bitcast<u32>(scale));
    return pack_octet(factor * octet[0], factor * octet[1]);
}

fn final_score(score: f32) -> f32 {
#if SOFTCAPPED
    return softcapped(score, SOFTCAP);
#else
    return score;
#end
}

// Sines are only accurate near 0. Tau is split so that each product is exact.
fn within_a_turn(angles: vec4<f32>) -> vec4<f32> {
    let turns = round(angles * 0.15915494);
    let coarse = fma(turns, vec4(-6.28125), angles);
    return fma(turns, vec4(-3.019916e-7), fma(turns, vec4(-1.9350052e-3), coarse));
}

// Queries are the first of these, and keys the second.
#each OPERAND
#if READ
@group(0) @binding(auto) var<storage> operand$: array<vec4<f32>>;
#if NORMED
@group(0) @binding(auto) var<storage> gain$: array<vec4<f32>>;
#end

// One quad of a head, normed and rotated. The first TURNING quads pair with as many after them.
fn rotated$(row: u32, position: u32, head: u32, quad: u32) -> vec4<f32> {
    let start = (row * HEADS + head) * QUADS;
    let partner = (quad + TURNING) % (2u * TURNING);
    var pair = mat2x4(operand$[start + quad], operand$[start + partner]);
    var factors = vec4(1.0);
#if NORMED
    var squares = vec4(0.0);
    for (var at = 0u; at < QUADS; at += 4u) {
#unroll n 4
        // A rotation keeps a pair's length, but for the magnitude.
        let grown = select(1.0, MAGNITUDE, NORMS_LAST && at + n < 2u * TURNING);
        squares += grown * grown * operand$[start + at + n] * operand$[start + at + n];
#end
    }
    factors *= inverseSqrt(dot(squares, vec4(1.0)) / f32(DIM) + EPSILON);
#if NORMS_LAST
    factors *= gain$[quad];
#else
    pair = mat2x4(pair[0] * gain$[quad], pair[1] * gain$[partner]);
#end
#end
    let angles = within_a_turn(f32(position) * frequencies[quad % TURNING]);
    let direction = select(1.0, -1.0, quad < partner);
    let turned = MAGNITUDE * (pair[0] * cos(angles) + direction * pair[1] * sin(angles));
    return factors * select(pair[0], turned, 2u * TURNING == QUADS || quad < 2u * TURNING);
}
#end
#end

#if APPENDS
@group(0) @binding(auto) var<storage> new_values: array<mat2x4<f32>>;

// The largest key and value elements of each thread's octet.
var<workgroup> octet_peaks: array<vec2<f32>, THREADS>;

// One octet of a new position, in f32.
struct Unrounded {
    key: mat2x4<f32>,
    value: mat2x4<f32>,
}

// The same as the cache holds it.
struct Entry {
    key: Octet,
    value: Octet,
    scales: vec2<f32>,
}

fn new_octet(row: u32, head: u32, octet: u32) -> Unrounded {
    let position = token_of(row).position;
    let low = rotated1(row, position, head, 2u * octet);
    let key = mat2x4(low, rotated1(row, position, head, 2u * octet + 1u));
    let value = new_values[(row * KEY_HEADS + head) * OCTETS + octet];
    octet_peaks[thread] = vec2(octet_peak(key), octet_peak(value));
    return Unrounded(key, value);
}

// Needs a barrier after `new_octet`. The head's octets belong to the threads from `first` on.
fn rounded(octet: Unrounded, first: u32) -> Entry {
    var peaks = vec2(0.0);
#unroll n OCTET_COUNT
    peaks = max(peaks, octet_peaks[first + n]);
#end
    let scales = vec2(scale_to_fit(peaks.x), scale_to_fit(peaks.y));
    return Entry(pack_scaled(octet.key, scales.x), pack_scaled(octet.value, scales.y), scales);
}

fn append(row: u32, head: u32, octet: u32, entry: Entry) {
    let token = token_of(row);
    let page = page_of(token, token.position, head);
    key_cache[page].octets[key_at(token.position, octet)] = entry.key;
    value_cache[page].octets[value_at(token.position, octet)] = entry.value;
#if HALVES
    if octet == 0u {
        key_cache[page].scales[token.position % PAGE_TOKENS] = entry.scales.x;
        value_cache[page].scales[token.position % PAGE_TOKENS] = entry.scales.y;
    }
#end
}
#end
