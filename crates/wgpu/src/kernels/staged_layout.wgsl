// Where a staged input lies: activations that were rounded once, for all workgroups of
// matvec_staged.wgsl.
//
// Tokens go in tiles of STAGED_TOKENS. A tile goes chunk by chunk, and within a chunk token by
// token, with one record for each: the high and the low bytes of both halves, then their summaries.
// After its records come each token's sums of squares, one for each half, if there is a norm.

const RECORD_VECTORS = 5u;
const CHUNK_VECTORS = STAGED_TOKENS * RECORD_VECTORS;

// The vector at which a tile starts.
fn staged_tile_at(tile: u32, chunks: u32) -> u32 {
    return tile * chunks * (CHUNK_VECTORS + STAGED_TOKENS / 2u);
}

// The word at which the squares of one of a tile's tokens start.
fn staged_squares_at(tile: u32, token: u32, chunks: u32) -> u32 {
    return 4u * (staged_tile_at(tile, chunks) + chunks * CHUNK_VECTORS) + token * 2u * chunks;
}
