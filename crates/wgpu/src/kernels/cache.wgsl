// Head norms, rotation and the paged cache, in octets: eight elements of a head.
//
// Within a page and a head, keys are ordered by octet and then by position, and values the other
// way round. That is how neighbouring threads read them.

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

@group(0) @binding(auto) var<storage, read_write> key_cache: array<Octet>;
@group(0) @binding(auto) var<storage, read_write> value_cache: array<Octet>;
@group(0) @binding(auto) var<storage> frequencies: array<vec4<f32>>;

fn first_visible(position: u32) -> u32 {
    return select(0u, max(position + 1u, WINDOW) - WINDOW, WINDOW > 0u);
}

// Where one head's share of the page with this position starts.
fn page_start(token: Token, position: u32, head: u32) -> u32 {
    let page = page_entry(token.tables[min(WINDOW, 1u)] + position / PAGE_TOKENS);
    return (page * KEY_HEADS + head) * PAGE_TOKENS * OCTETS;
}

fn key_at(page: u32, position: u32, octet: u32) -> u32 {
    return page + octet * PAGE_TOKENS + position % PAGE_TOKENS;
}

fn value_at(page: u32, position: u32, octet: u32) -> u32 {
    return page + position % PAGE_TOKENS * OCTETS + octet;
}

fn final_score(score: f32) -> f32 {
#if CAPPED
    return capped(score, CAP);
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

struct Entry {
    key: Octet,
    value: Octet,
}

fn new_entry(row: u32, head: u32, octet: u32) -> Entry {
    let position = token_of(row).position;
    let low = rotated1(row, position, head, 2u * octet);
    let high = rotated1(row, position, head, 2u * octet + 1u);
    let value = new_values[(row * KEY_HEADS + head) * OCTETS + octet];
    return Entry(pack_octet(low, high), pack_octet(value[0], value[1]));
}

fn append(row: u32, head: u32, octet: u32, entry: Entry) {
    let token = token_of(row);
    let page = page_start(token, token.position, head);
    key_cache[key_at(page, token.position, octet)] = entry.key;
    value_cache[value_at(page, token.position, octet)] = entry.value;
}
#end
