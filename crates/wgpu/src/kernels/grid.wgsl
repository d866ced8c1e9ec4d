// Fetches the chunks of a weight whose codes index a grid. It is in the host's layout: see
// quant/src/panels.rs. The grid follows it in its buffer, as src/layout.rs arranges it.

struct Chunk$ {
    // A byte of each index: of the entries for every eight columns, or for each half of those.
    low: array<u32, LOOKUPS>,
#if HIGH_WORDS
    high: array<u32, HIGH_WORDS>,
#end
    signs: u32,
    factors: u32,
    block: u32,
    // The chunk's place in its superblock.
    place: u32,
}

fn fetch$(matrix: u32, expert: u32, row: u32, index: u32) -> Chunk$ {
    let superblock = (expert * TILES + row / 16u) * TILE_WORDS + index / 8u * BLOCK_WORDS + row % 16u;
    var chunk: Chunk$;
    chunk.place = index % 8u;
    let at = superblock + HEADER_WORDS + chunk.place * CHUNK_WORDS;
#unroll l LOOKUPS
    chunk.low[l] = word$(matrix, at + 16u * l);
#end
#unroll w HIGH_WORDS
    chunk.high[w] = word$(matrix, superblock + 16u * (1u + CHUNK_GROUPS + w));
#end
#if SIGNED
    chunk.signs = word$(matrix, at + 16u * LOOKUPS);
#end
    chunk.factors = word$(matrix, superblock + 16u * (1u + chunk.place * CHUNK_GROUPS / 8u));
    chunk.block = word$(matrix, superblock);
    return chunk;
}

fn scales$(chunk: Chunk$, row: u32) -> vec4<f32> {
    let nibbles = chunk.factors >> (chunk.place * CHUNK_GROUPS % 8u * 4u);
    let factors = vec2(nibbles, nibbles >> (4u * CHUNK_GROUPS - 4u)) & vec2(15u);
    return vec4(bitcast<f32>(chunk.block) * vec2<f32>(2u * factors + 1u), 0.0, 0.0);
}

fn grid_word$(at: u32) -> u32 {
#if TABLE_WORDS
    return table$[at];
#else
    return word$(0u, COLUMNS_AT + at);
#end
}

fn stored_codes$(chunk: Chunk$, quad: u32) -> u32 {
    let octet = quad / 2u;
    let half = quad % 2u;
    var index = (chunk.low[half % LOOKUPS] >> (8u * octet)) & 0xffu;
#unroll b HIGH_BITS
    let plane = chunk.high[b * LOOKUPS + half % LOOKUPS] >> chunk.place;
    index |= ((plane >> (8u * octet)) & 1u) << (8u + b);
#end
#if SIGNED
    // A byte is 128 + m. Its complement plus 1 is 128 - m.
    let negative = (in_quad_order$(chunk.signs) >> (4u * half + octet)) & 0x01010101u;
    return (grid_word$(select(2u * index + half, index, LOOKUPS == 2u)) ^ (negative * 0xffu)) + negative;
#else
    return (grid_word$(index) >> (4u * half)) & 0x0f0f0f0fu;
#end
}
