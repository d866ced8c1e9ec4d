// Shared by the tiled matmuls. A token tile is up to TILE_TOKENS GEMM rows: consecutive tokens or,
// for experts, assignments that sort_by_expert.wgsl has gathered for one expert. With BY_HEAD it
// is one of the TOP_K heads of consecutive tokens.

#include batch
#include gemm
#include run_bands

@group(0) @binding(auto) var<storage> packed: array<vec4<u32>>;

struct TokenTile {
    expert: u32,
    first: u32,
    count: u32,
}

#if ROUTED
@group(0) @binding(auto) var<storage> token_tiles: array<TokenTile>;
@group(0) @binding(auto) var<storage> sorted_assignments: array<u32>;
#end

fn token_tile_at(index: u32) -> TokenTile {
#if ROUTED
    return token_tiles[index];
#elif BY_HEAD
    let first = min(index / TOP_K * TILE_TOKENS, row_count());
    return TokenTile(index % TOP_K, first, min(TILE_TOKENS, row_count() - first));
#else
    let end = min(launch.end_row, row_count() * ROWS_EACH);
    let first = min(launch.first_row + index * TILE_TOKENS, end);
    return TokenTile(0u, first, min(TILE_TOKENS, end - first));
#end
}

fn has_work(tile: u32) -> bool {
    return token_tile_at(tile / SPLITS).count > 0u;
}

// Offsets past the tile's end repeat its last row.
fn row_of(tile: TokenTile, offset: u32) -> u32 {
    let at = tile.first + min(offset, tile.count - 1u);
#if ROUTED
    return sorted_assignments[at];
#elif BY_HEAD
    return at * TOP_K + tile.expert;
#else
    return at;
#end
}

// With OWN_OUTPUT or OWN_INPUT, that buffer holds only the launch's range of rows.
fn output_row(tile: TokenTile, offset: u32) -> u32 {
#if OWN_OUTPUT
    return row_of(tile, offset) - launch.first_row;
#else
    return row_of(tile, offset);
#end
}

fn input_row(tile: TokenTile, offset: u32) -> u32 {
#if OWN_INPUT
    return row_of(tile, offset) - launch.first_row;
#elif ROUTED
    return row_of(tile, offset) / GEMM_ROWS_PER_INPUT;
#else
    return row_of(tile, offset);
#end
}

#if IM2COL
#include im2col
#else
@group(0) @binding(auto) var<storage> row_factors: array<f32>;

// Where a row of input starts.
alias Source = u32;

fn source_of(tile: TokenTile, offset: u32) -> Source {
    return input_row(tile, offset) * (PADDED_COLUMNS / VECTOR_COLUMNS);
}

fn packed_vector(source: Source, index: u32) -> vec4<u32> {
    return packed[source + index];
}

fn row_factor(tile: TokenTile, offset: u32) -> f32 {
    return row_factors[input_row(tile, offset)];
}
#end

// With a gate, half of a tile's rows come from the gate weight and half from up.
const BAND_ROWS = TILE_ROWS / MATRICES;
