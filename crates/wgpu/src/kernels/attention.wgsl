// Shared by the attention kernels: head norms, RoPE, and the KV cache's entries for new positions.

#include batch
#include kv_cache

@group(0) @binding(auto) var<storage> frequencies: array<vec4<f32>>;
#if HAS_AXES
@group(0) @binding(auto) var<storage> axes: array<vec4<f32>>;
#end

// The token that a row of queries attends from. With OUTPUT_ROWS, the rows are the step's outputs.
fn token_of_query(row: u32) -> Token {
#if OUTPUT_ROWS
    return token_of_output(row);
#else
    return token_of(row);
#end
}

fn first_visible(position: u32) -> u32 {
    return select(0u, max(position + 1u, WINDOW) - WINDOW, WINDOW > 0u);
}

// The last position that a row sees. With BY_ROW, the rows are tokens.
fn last_visible(row: u32, position: u32) -> u32 {
#if BY_ROW
    return last_visible_of(row);
#else
    return position;
#end
}

// A bound on that for all these rows. The KV cache holds every position up to it.
fn last_visible_to(rows: QueryTile) -> u32 {
    return select(rows.position + rows.count - 1u, rows.last_visible, BY_ROW);
}

// The positions by which one quad of a row's pairs rotates. With HAS_AXES, the rows are tokens.
fn rope_positions(row: u32, position: u32, quad: u32) -> vec4<f32> {
#if HAS_AXES
    let coordinates = vec4<f32>(coordinates_of(row));
    var positions = coordinates.xxxx;
#unroll n 3
    positions = select(positions, vec4(coordinates[n + 1u]), axes[quad] == vec4(f32(n + 1u)));
#end
    return positions;
#else
    return vec4(f32(position));
#end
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

// OPERAND 0 is the queries, and 1 the keys. One that is PREPARED has had its norm and RoPE already.
// With LATENT, the kernels that attend have the latent queries as that operand.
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
#if PREPARED
    return operand$[start + quad];
#else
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
#if GROWS
    factors *= 1.0 + GROWTH_RATE * log(1.0 + f32(position / GROWTH_PERIOD));
#end
    let positions = rope_positions(row, position, quad % ROTATED_QUADS);
    let angles = reduce_angles(positions * frequencies[quad % ROTATED_QUADS]);
    let direction = select(1.0, -1.0, quad < partner);
    let rotated = MAGNITUDE * (pair[0] * cos(angles) + direction * pair[1] * sin(angles));
    return factors
        * select(pair[0], rotated, 2u * ROTATED_QUADS == QUADS || quad < 2u * ROTATED_QUADS);
#end
}
#end
#end

#if WRITES_CACHE
@group(0) @binding(auto) var<storage> new_values: array<mat2x4<f32>>;
#if LATENT
@group(0) @binding(auto) var<storage> latent_weight: array<mat2x4<f32>>;
#end

// For each octet: its largest key and value elements, then the sums of squares for their norms.
var<workgroup> octet_summaries: array<vec4<f32>, NEW_OCTETS>;

// One octet of a new position, in f32 and without its norms' factors.
struct Unrounded {
    key: mat2x4<f32>,
    value: mat2x4<f32>,
}

// The head's summaries go to `octet_summaries` from `first` on. With CACHE_INT8, every thread must
// call this.
fn new_octet(row: u32, head: u32, octet: u32, first: u32) -> Unrounded {
    let position = token_of(row).position;
    // Beside a latent, the octets past the key's end repeat its others.
    let quad = 2u * select(octet, octet % KEY_OCTETS, LATENT);
    var key = mat2x4(rotated1(row, position, head, quad), rotated1(row, position, head, quad + 1u));
#if CACHE_INT8
    key = hadamard(key);
#end
    var value = new_values[(row * KV_HEADS + head) * OCTETS + octet];
    let key_squares = squares1(row, head, quad) + squares1(row, head, quad + 1u);
    let value_squares = dot(value[0], value[0]) + dot(value[1], value[1]);
#if LATENT
    value = mat2x4(value[0] * latent_weight[octet][0], value[1] * latent_weight[octet][1]);
#end
    octet_summaries[first + octet] =
        vec4(octet_absmax(key), octet_absmax(value), key_squares, value_squares);
    return Unrounded(key, value);
}

// Needs a barrier after `new_octet`.
fn rounded(octet: Unrounded, first: u32) -> Entry {
    var largest_bits = vec2(0u);
    var squares = vec2(0.0);
#unroll n OCTET_COUNT
    let summary = octet_summaries[first + n];
    largest_bits = max(largest_bits, bitcast<vec2<u32>>(summary.xy));
    squares += summary.zw;
#end
    var factors = vec2(norm_factor1(squares.x), 1.0);
#if VALUE_NORMED
    factors.y = inverseSqrt(squares.y / f32(HEAD_DIM) + VALUE_EPSILON);
#end
    let largest = abs(bitcast<vec2<f32>>(largest_bits) * factors);
    let scales = vec2(cache_scale(largest.x), cache_scale(largest.y));
    let key = pack_octet(octet.key * factors.x, scales.x);
    return Entry(key, pack_octet(octet.value * factors.y, scales.y), scales);
}
#end
