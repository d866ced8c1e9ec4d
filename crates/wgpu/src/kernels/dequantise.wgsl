// Dequantises one weight, or a gate and an up weight of the same format, from the layout in
// src/layout.rs.
//
// The unit is a chunk: 32 columns of one row, in eight quads. `fetch` only loads, so a kernel can
// call it long before it needs the values.

@group(0) @binding(auto) var<storage> weights$: array<vec4<u32>>;
#if GATED
@group(0) @binding(auto) var<storage> up_weights: array<vec4<u32>>;
#end

fn vector$(matrix: u32, at: u32) -> vec4<u32> {
#if GATED
    if matrix == 1u {
        return up_weights[at];
    }
#end
    return weights$[at];
}

// The word that lies `offset` words after the start of a vector. If only the vector changes along a
// row, a kernel's loop is left with less arithmetic than one index would give it.
fn word_after$(matrix: u32, vector: u32, offset: u32) -> u32 {
#if GATED
    if matrix == 1u {
        return up_weights[vector + offset / 4u][offset % 4u];
    }
#end
    return weights$[vector + offset / 4u][offset % 4u];
}

fn word$(matrix: u32, at: u32) -> u32 {
    return word_after$(matrix, 0u, at);
}

#if TABLE_WORDS
// A small grid, or else a codebook four times over: once shifted to each byte of a word. Its sixteen
// entries lie in different banks, so a look-up is one access, where selecting among constants takes
// eight operations.
var<workgroup> table$: array<u32, TABLE_WORDS>;
#end

// Every thread must call this before any of them dequantises.
fn fill_table$() {
#if TABLE_WORDS
    for (var at = thread; at < TABLE_WORDS; at += THREADS) {
#if GRID
        table$[at] = word$(0u, COLUMNS_AT + at);
#else
        let values = unpack4xU8(vec4(TABLE_0, TABLE_1, TABLE_2, TABLE_3)[at % 16u / 4u]);
        table$[at] = values[at % 4u] << (at / 16u * 8u);
#end
    }
    workgroupBarrier();
#end
}

#if E2M1
// Decodes the eight E2M1 floats of a word at once, and returns those in the low or the high halves
// of its bytes, as 16 + twice their values.
fn decode_e2m1$(word: u32, shift: u32) -> u32 {
    // The magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12. So each gains its excess over 4,
    // and 7 gains 2 more.
    let excess = word & (((word >> 2u) & 0x11111111u) * 3u);
    let magnitudes = (word & 0x77777777u) + excess + (excess & (excess << 1u) & 0x22222222u);
    // Flipping bit 4 of a magnitude m gives 16 + m, and flipping the four below it gives 15 - m.
    let signs = (word >> (shift + 3u)) & 0x01010101u;
    return (((magnitudes >> shift) & 0x0f0f0f0fu) ^ (0x10101010u - signs)) + signs;
}
#end

#if MINIFLOATS
// These are the top bits of an f16, whose subnormals a GPU may flush.
fn minifloats$(bits: vec2<u32>) -> vec2<f32> {
    let normal = bitcast<vec2<f32>>((bits << vec2(20u)) + (112u << 23u));
    return select(normal, vec2<f32>(bits) / 131072.0, bits < vec2(8u));
}
#end

#if ZERO_POINTS
// The scales of the two halves of a chunk, then the offsets that their zero points amount to.
fn with_zero_points$(scales: vec2<f32>, zero_points: vec2<u32>) -> vec4<f32> {
    return vec4(scales, -scales * vec2<f32>(zero_points));
}
#end

// The f16 factors of eight columns.
fn column_factors$(matrix: u32, expert: u32, octet: u32) -> vec4<u32> {
    return vector$(matrix, COLUMNS_AT / 4u + expert * CHUNKS * 4u + octet);
}

// Takes the bytes of a quad's columns from the host's order to 0, 2, 1 and 3.
fn in_quad_order$(bytes: u32) -> u32 {
    return (bytes & 0xff0000ffu) | ((bytes >> 8u) & 0xff00u) | ((bytes << 8u) & 0xff0000u);
}

#if GRID
#include grid
#elif PANELS
#include panels
#else
struct Chunk$ {
#if VECTORS
    vectors: array<vec4<u32>, VECTORS>,
#end
    pairs: vec2<u32>,
    singles: u32,
    factors: u32,
    zero_points: u32,
    block: u32,
#if COLUMN_FACTORS
    columns: array<vec4<u32>, 4>,
#end
}

fn fetch$(matrix: u32, expert: u32, row: u32, index: u32) -> Chunk$ {
    let tile = (expert * TILES + row / 16u) * TILE_WORDS;
    let lane = row % 16u;
    var chunk: Chunk$;
#unroll v VECTORS
    chunk.vectors[v] = vector$(matrix, tile / 4u + (index * VECTORS + v) * 16u + lane);
#end
#if PAIRS
    chunk.pairs.x = word_after$(matrix, index * 8u, tile + PAIRS_AT + lane);
    chunk.pairs.y = word_after$(matrix, index * 8u + 4u, tile + PAIRS_AT + lane);
#end
#if SINGLES
    chunk.singles = word_after$(matrix, index * 4u, tile + SINGLES_AT + lane);
#end
#if FACTOR_BITS
    let factors = tile + FACTORS_AT + lane / (32u / FACTOR_BITS);
    chunk.factors = word_after$(matrix, index / FACTOR_CHUNKS * (FACTOR_BITS / 8u), factors);
#end
#if ZERO_POINT_BITS
    let zeros = tile + ZERO_POINTS_AT + lane / (32u / ZERO_POINT_BITS);
    chunk.zero_points = word_after$(matrix, index / FACTOR_CHUNKS * (ZERO_POINT_BITS / 8u), zeros);
#end
#if BLOCK_CHUNKS
    chunk.block = word_after$(matrix, index / BLOCK_CHUNKS * 4u, tile + BLOCKS_AT + lane);
#end
#if COLUMN_FACTORS
#unroll o 4
    chunk.columns[o] = column_factors$(matrix, expert, index * 4u + o);
#end
#end
    return chunk;
}

// The scales of the two halves of a chunk, then their offsets.
fn scales$(chunk: Chunk$, row: u32) -> vec4<f32> {
#if ZERO_POINT_BITS
    let own = unpack4xU8(chunk.zero_points >> (row * ZERO_POINT_BITS % 32u));
    return with_zero_points$(stored_scales$(chunk, row).xy, select(own.xx, own.xy, TWO_SCALES));
#elif ZERO_POINTS
    return with_zero_points$(stored_scales$(chunk, row).xy, vec2(chunk.factors >> 16u));
#else
    return stored_scales$(chunk, row);
#end
}

fn stored_scales$(chunk: Chunk$, row: u32) -> vec4<f32> {
    let own_half = (chunk.factors >> (row % 2u * 16u)) & 0xffffu;
    let factors = select(chunk.factors, own_half, FACTOR_BITS == 16u);
#if OFFSETS
    let block = unpack2x16float(chunk.block);
#else
    let block = vec2(bitcast<f32>(chunk.block), 0.0);
#end
#if HALF_SCALES
    return unpack2x16float(factors).xxyy;
#elif GROUPED
    let floats = bitcast<f32>(chunk.block) * unpack2x16float(factors);
    return select(floats.xxyy, vec4(floats, 0.0, 0.0), TWO_SCALES);
#elif TWO_SCALES
    return vec4(bitcast<vec2<f32>>(vec2(factors, chunk.block)), 0.0, 0.0);
#elif FLOAT_SCALES
    let offset = select(0.0, bitcast<f32>(chunk.block), STORED_OFFSETS);
    return vec2(bitcast<f32>(factors << (32u - FACTOR_BITS)), offset).xxyy;
#elif MINIFLOATS
    return vec4(block.x * minifloats$(unpack4xU8(factors).xy), 0.0, 0.0);
#elif GROUPS_OF_16
    let offsets = select(vec2(0.0), block.y * vec2<f32>(unpack4xU8(factors).zw), OFFSETS);
    return vec4(block.x * vec2<f32>(unpack4xI8(factors).xy), offsets);
#elif GROUPS_OF_32
    let offset = select(0.0, block.y * f32(unpack4xU8(factors).y), OFFSETS);
    return vec2(block.x * f32(unpack4xI8(factors).x), offset).xxyy;
#else
    return vec4(block.xx, 0.0, 0.0);
#end
}

#if QUANTISED
fn stored_codes$(chunk: Chunk$, quad: u32) -> u32 {
    var codes = 0u;
#if BYTES
    codes = chunk.vectors[quad / 4u][quad % 4u];
#elif E2M1
    codes = decode_e2m1$(chunk.vectors[0][quad / 2u], quad % 2u * 4u);
#elif VECTORS
    codes = (chunk.vectors[0][quad / 2u] >> (quad % 2u * 4u)) & 0x0f0f0f0fu;
#end
#if PAIRS
    codes |= ((chunk.pairs[quad / 4u] >> (quad % 4u * 2u)) & 0x03030303u) << (4u * VECTORS);
#end
#if SINGLES
    codes |= ((chunk.singles >> quad) & 0x01010101u) << (4u * VECTORS + 2u * u32(PAIRS));
#end
    return codes;
}
#end
#end

#if QUANTISED
// The codes of a quad's columns 0, 2, 1 and 3, one byte each. A code's value is code - ZERO.
fn codes$(chunk: Chunk$, quad: u32) -> u32 {
    var codes = stored_codes$(chunk, quad);
#if DOUBLED
    codes <<= 1u;
#elif TABLE
    let index = unpack4xU8(codes);
    codes = table$[index.x] | table$[16u + index.y] | table$[32u + index.z] | table$[48u + index.w];
#end
    return codes;
}
#end

fn values$(chunk: Chunk$, scales: vec4<f32>, quad: u32) -> vec4<f32> {
#if QUANTISED
    // Under this exponent, a byte is the f32 2^23 + byte. That is quicker than a conversion.
    let biased = bitcast<vec4<f32>>(unpack4xU8(codes$(chunk, quad)).xzyw | vec4(0x4b000000u));
    let codes = biased - f32(0x800000u + ZERO);
    var values = codes * scales[quad / 4u] + scales[2u + quad / 4u];
#if COLUMN_FACTORS
    let factors = chunk.columns[quad / 2u];
    values *= widen(select(factors.xy, factors.zw, quad % 2u == 1u));
#end
    return values;
#elif FP8
    // A code's sign and its other bits are the top of an f16, with a gap between them.
    let codes = vec2(chunk.vectors[quad / 4u][quad % 4u]) << vec2(8u, 0u);
    let halves = (codes & vec2(0x80008000u)) | ((codes >> vec2(1u)) & vec2(0x3f803f80u));
    return widen(halves) * scales.x;
#elif FLOAT32
    return bitcast<vec4<f32>>(chunk.vectors[quad]);
#else
    let octet = chunk.vectors[quad / 2u];
    let halves = select(octet.xy, octet.zw, quad % 2u == 1u);
#if FLOAT16
    return widen(halves);
#else
    return bitcast<vec4<f32>>((halves.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
#end
#end
}
