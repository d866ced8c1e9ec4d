// Fetches the chunks of a streamed weight, which stays in the host's layout: see
// quant/src/panels.rs. A chunk is what that layout calls a tile.

struct Chunk$ {
#if QUANTISED
    planes: array<u32, CODE_BITS>,
    scales: vec4<f32>,
#else
    vectors: array<vec4<u32>, VECTORS>,
    scale: f32,
#end
}

// A lane's element of a vector of 16 bytes, or of 16 halves, that starts at word `at`.
fn byte$(matrix: u32, at: u32, lane: u32) -> u32 {
    return (word$(matrix, at + lane / 4u) >> (lane % 4u * 8u)) & 0xffu;
}

fn half$(matrix: u32, at: u32, lane: u32) -> u32 {
    return (word$(matrix, at + lane / 2u) >> (lane % 2u * 16u)) & 0xffffu;
}

#if QUANTISED
fn float_scale$(matrix: u32, at: u32, lane: u32) -> f32 {
#if SINGLE_SCALES
    return bitcast<f32>(word$(matrix, at + lane));
#elif EXPONENT_SCALES
    let exponent = byte$(matrix, at, lane);
    return bitcast<f32>(select((exponent - 1u) << 23u, 0x200000u << exponent, exponent < 2u));
#else
    return unpack2x16float(half$(matrix, at, lane)).x;
#end
}

fn fetch$(matrix: u32, expert: u32, row: u32, index: u32) -> Chunk$ {
    let lane = row % 16u;
    let panel = (expert * TILES + row / 16u) * TILE_WORDS;
    let superblock = panel + ROW_SCALE_WORDS + index / BLOCK_CHUNKS * BLOCK_WORDS;
    let at = superblock + HEADER_WORDS + index % BLOCK_CHUNKS * CHUNK_WORDS;
    var chunk: Chunk$;
#unroll p CODE_BITS
    chunk.planes[p] = word$(matrix, at + FACTOR_WORDS + p * 16u + lane);
#end
    var scales = vec2(float_scale$(matrix, superblock, lane));
    var offsets = vec2(0.0);
#if STORED_OFFSETS
    offsets = vec2(float_scale$(matrix, superblock + HEADER_WORDS / 2u, lane));
#elif TWO_SCALES
    scales.y = float_scale$(matrix, superblock + HEADER_WORDS / 2u, lane);
#end
#if FACTOR_WORDS
    // With one group, both halves of the chunk read the same factors.
    let second = at + FACTOR_WORDS - FACTOR_WORDS / CHUNK_GROUPS;
    let factors = vec2(byte$(matrix, at, lane), byte$(matrix, second, lane));
#if MINIFLOATS
    scales *= minifloats$(factors);
#else
    scales *= vec2<f32>(bitcast<vec2<i32>>(factors << vec2(24u)) >> vec2(24u));
#end
#if OFFSETS
    offsets *= vec2<f32>(vec2(byte$(matrix, at + 4u, lane), byte$(matrix, second + 4u, lane)));
#end
#end
#if GROUPED
    let row_scale = bitcast<f32>(word$(matrix, panel + lane));
    scales *= row_scale;
    offsets *= row_scale;
#end
#if ZERO_POINTS
    // They end a header. With one group, both halves of the chunk read the same.
    let ends = superblock + vec2(HEADER_WORDS / CHUNK_GROUPS, HEADER_WORDS);
    let zero_points = vec2(byte$(matrix, ends.x - 4u, lane), byte$(matrix, ends.y - 4u, lane));
    chunk.scales = with_zero_points$(scales, zero_points);
#else
    chunk.scales = vec4(scales, offsets);
#end
    return chunk;
}

fn scales$(chunk: Chunk$, row: u32) -> vec4<f32> {
    return chunk.scales;
}

fn stored_codes$(chunk: Chunk$, quad: u32) -> u32 {
    var codes = 0u;
#if BYTES
    codes = chunk.planes[quad];
#elif VECTORS
    codes = (chunk.planes[quad % 4u] >> (quad / 4u * 4u)) & 0x0f0f0f0fu;
#end
#if PAIRS
    let pairs = chunk.planes[4u * VECTORS + quad % 2u];
    codes |= ((pairs >> (quad / 2u * 2u)) & 0x03030303u) << (4u * VECTORS);
#end
#if SINGLES
    codes |= ((chunk.planes[CODE_BITS - 1u] >> quad) & 0x01010101u) << (CODE_BITS - 1u);
#end
    codes = in_quad_order$(codes);
#if E2M1
    codes = decode_e2m1$(codes, 0u);
#end
    return codes;
}
#else
fn float_bits$(matrix: u32, panel: u32, lane: u32, column: u32) -> u32 {
    if column >= PANEL_COLUMNS {
        return 0u;
    }
#if FLOAT32
    return word$(matrix, panel + 16u * column + lane);
#elif FP8
    // The word has this column and the next three.
    let blocks = (CHUNKS + BLOCK_CHUNKS - 1u) / BLOCK_CHUNKS;
    return word$(matrix, panel + blocks * 16u + 4u * column + lane);
#else
    return half$(matrix, panel + 8u * column, lane);
#end
}

fn fetch$(matrix: u32, expert: u32, row: u32, index: u32) -> Chunk$ {
    let panel = (expert * TILES + row / 16u) * TILE_WORDS;
    var chunk: Chunk$;
#unroll v VECTORS
#unroll w 4
#if FLOAT32
    chunk.vectors[v][w] = float_bits$(matrix, panel, row % 16u, 32u * index + 4u * v + w);
#elif FP8
    let codes = float_bits$(matrix, panel, row % 16u, 32u * index + 16u * v + 4u * w);
    chunk.vectors[v][w] = in_quad_order$(codes);
#else
    let column = 32u * index + 8u * v + 2u * w;
    let high = float_bits$(matrix, panel, row % 16u, column + 1u);
    chunk.vectors[v][w] = float_bits$(matrix, panel, row % 16u, column) | (high << 16u);
#end
#end
#end
#if FP8
    chunk.scale = bitcast<f32>(word$(matrix, panel + index / BLOCK_CHUNKS * 16u + row % 16u));
#end
    return chunk;
}

fn scales$(chunk: Chunk$, row: u32) -> vec4<f32> {
    return vec4(chunk.scale, chunk.scale, 0.0, 0.0);
}
#end
