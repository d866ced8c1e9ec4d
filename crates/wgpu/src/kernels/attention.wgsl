// Shared by the attention kernels: the paged KV cache, head norms and RoPE.
//
// Within one KV head's part of a page, keys are stored [octet][position] and values
// [position][octet], so that the loads of neighbouring threads coalesce. In an f16 cache, a scale
// per position follows: the power of two that its key or value was divided by to fit f16's range.

#include batch

const QUADS = HEAD_DIM / 4u;
const OCTETS = HEAD_DIM / 8u;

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

// The index in the KV cache of one head's part of the page that has this position.
fn page_of(token: Token, position: u32, head: u32) -> u32 {
    let table = token.tables_at + STATE_GROUP * token.table_length;
    return batch_word(table + position / PAGE_TOKENS) * KV_HEADS + head;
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

fn octet_absmax(octet: mat2x4<f32>) -> f32 {
    return max(absmax(octet[0]), absmax(octet[1]));
}

// The power of two nearest to 1 whose division brings a head with this largest element into range.
fn scale_to_fit(largest: f32) -> f32 {
#if HALVES
    let biased = bitcast<u32>(largest) >> 23u;
    let scale = 127u + biased - clamp(biased, MIN_BIASED_EXPONENT, MAX_BIASED_EXPONENT);
    return select(bitcast<f32>(max(scale, 127u - MAX_SCALE_EXPONENT) << 23u), 1.0, biased == 0u);
#else
    return 1.0;
#end
}

// Divides an octet by a power of two, exactly, and rounds it.
fn pack_scaled(octet: mat2x4<f32>, scale: f32) -> Octet {
    let factor = bitcast<f32>((254u << 23u) - bitcast<u32>(scale));
    return pack_octet(factor * octet[0], factor * octet[1]);
}

fn softcapped_score(score: f32) -> f32 {
#if SOFTCAPPED
    return softcapped(score, SOFTCAP);
#else
    return score;
#end
}

// Range reduction, since `sin` and `cos` are accurate only near 0. 2π is split in three so that
// each product is exact.
fn reduce_angles(angles: vec4<f32>) -> vec4<f32> {
    let turns = round(angles * 0.15915494);
    let coarse = fma(turns, vec4(-6.28125), angles);
    return fma(turns, vec4(-3.019916e-7), fma(turns, vec4(-1.9350052e-3), coarse));
}

// OPERAND 0 is the queries, and 1 the keys.
#each OPERAND
#if READ
@group(0) @binding(auto) var<storage> operand$: array<vec4<f32>>;
#if NORMED
@group(0) @binding(auto) var<storage> norm_weight$: array<vec4<f32>>;
#end

// The sum of squares that one quad adds to its head's norm.
fn squares$(row: u32, head: u32, quad: u32) -> f32 {
    // RoPE preserves a pair's length, apart from the factor MAGNITUDE.
    let grown = select(1.0, MAGNITUDE, NORM_AFTER_ROPE && quad < 2u * ROTATED_QUADS);
    let values = grown * operand$[(row * HEADS + head) * HEAD_STRIDE + quad];
    return dot(values, values);
}

// A head's 1 / RMS, or 1 if it has no norm.
fn norm_factor$(squares: f32) -> f32 {
#if NORMED
    return inverseSqrt(squares / f32(HEAD_DIM) + EPSILON);
#else
    return 1.0;
#end
}

// One quad of a head, after its norm weight and RoPE, but not yet multiplied by `norm_factor`. The
// first ROTATED_QUADS quads pair with as many after them, and any others are not rotated.
fn rotated$(row: u32, position: u32, head: u32, quad: u32) -> vec4<f32> {
    let start = (row * HEADS + head) * HEAD_STRIDE;
    let partner = (quad + ROTATED_QUADS) % (2u * ROTATED_QUADS);
    var pair = mat2x4(operand$[start + quad], operand$[start + partner]);
    var factors = vec4(1.0);
#if NORMED
#if NORM_AFTER_ROPE
    factors = norm_weight$[quad];
#else
    pair = mat2x4(pair[0] * norm_weight$[quad], pair[1] * norm_weight$[partner]);
#end
#end
    let angles = reduce_angles(f32(position) * frequencies[quad % ROTATED_QUADS]);
    let direction = select(1.0, -1.0, quad < partner);
    let rotated = MAGNITUDE * (pair[0] * cos(angles) + direction * pair[1] * sin(angles));
    return factors
        * select(pair[0], rotated, 2u * ROTATED_QUADS == QUADS || quad < 2u * ROTATED_QUADS);
}
#end
#end

#if WRITES_CACHE
@group(0) @binding(auto) var<storage> new_values: array<mat2x4<f32>>;

// For each octet: its largest key and value elements, then the sums of squares for their norms.
var<workgroup> octet_summaries: array<vec4<f32>, NEW_OCTETS>;

// One octet of a new position, in f32 and without its norms' factors.
struct Unrounded {
    key: mat2x4<f32>,
    value: mat2x4<f32>,
}

// The same octet as the KV cache stores it.
struct Entry {
    key: Octet,
    value: Octet,
    scales: vec2<f32>,
}

// The head's summaries go to `octet_summaries` from `first` on.
fn new_octet(row: u32, head: u32, octet: u32, first: u32) -> Unrounded {
    let position = token_of(row).position;
    let low = rotated1(row, position, head, 2u * octet);
    let key = mat2x4(low, rotated1(row, position, head, 2u * octet + 1u));
    let value = new_values[(row * KV_HEADS + head) * OCTETS + octet];
    let key_squares = squares1(row, head, 2u * octet) + squares1(row, head, 2u * octet + 1u);
    let value_squares = dot(value[0], value[0]) + dot(value[1], value[1]);
    octet_summaries[first + octet] =
        vec4(octet_absmax(key), octet_absmax(value), key_squares, value_squares);
    return Unrounded(key, value);
}

// Needs a barrier after `new_octet`.
fn rounded(octet: Unrounded, first: u32) -> Entry {
    var absmaxes = vec2(0.0);
    var squares = vec2(0.0);
#unroll n OCTET_COUNT
    let summary = octet_summaries[first + n];
    absmaxes = max(absmaxes, summary.xy);
    squares += summary.zw;
#end
    var factors = vec2(norm_factor1(squares.x), 1.0);
#if VALUE_NORMED
    factors.y = inverseSqrt(squares.y / f32(HEAD_DIM) + VALUE_EPSILON);
#end
    absmaxes *= factors;
    let scales = vec2(scale_to_fit(absmaxes.x), scale_to_fit(absmaxes.y));
    let key = pack_scaled(octet.key * factors.x, scales.x);
    return Entry(key, pack_scaled(octet.value * factors.y, scales.y), scales);
}

fn write_to_cache(row: u32, head: u32, octet: u32, entry: Entry) {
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
