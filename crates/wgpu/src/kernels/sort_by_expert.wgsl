// A counting sort of the token-to-expert assignments, which also cuts each expert's into token
// tiles.
//
// One workgroup does it all. `launch.dynamic_count` is the number of tiles to fill, and unused ones
// are left empty. The order within an expert varies from run to run, but no result depends on it.

#include batch

struct TokenTile {
    expert: u32,
    first: u32,
    count: u32,
}

@group(0) @binding(auto) var<storage> experts: array<u32>;
@group(0) @binding(auto) var<storage, read_write> token_tiles: array<TokenTile>;
@group(0) @binding(auto) var<storage, read_write> sorted_assignments: array<u32>;

var<workgroup> cursors: array<atomic<u32>, EXPERTS>;
var<workgroup> counts: array<u32, EXPERTS>;

fn run(group: u32) {
    let assignments = row_count() * TOP_K;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&cursors[expert], 0u);
    }
    workgroupBarrier();
    for (var assignment = thread; assignment < assignments; assignment += THREADS) {
        atomicAdd(&cursors[experts[assignment]], 1u);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        counts[expert] = atomicLoad(&cursors[expert]);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        var tile = 0u;
        for (var other = 0u; other < expert; other++) {
            first += counts[other];
            tile += div_ceil(counts[other], TILE_TOKENS);
        }
        atomicStore(&cursors[expert], first);
        for (var done = 0u; done < counts[expert]; done += TILE_TOKENS) {
            token_tiles[tile] =
                TokenTile(expert, first + done, min(TILE_TOKENS, counts[expert] - done));
            tile++;
        }
        for (; expert == EXPERTS - 1u && tile < launch.dynamic_count; tile++) {
            token_tiles[tile] = TokenTile(0u, 0u, 0u);
        }
    }
    workgroupBarrier();
    for (var assignment = thread; assignment < assignments; assignment += THREADS) {
        sorted_assignments[atomicAdd(&cursors[experts[assignment]], 1u)] = assignment;
    }
}
