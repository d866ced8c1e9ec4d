// The last step of a DeltaNet prefill: output = norm(output) * silu(gate), for each head.
//
// Grid: (row of the tile, query tile). The warps of a block take turns at the row's heads.
#include "delta_net.cuh"

constexpr int WARP_HEADS = divide_up(VALUE_HEADS, WARPS);

KERNEL(32 * WARPS, 1) {
  QueryTile tile = args.query_tiles[blockIdx.y];
  bool wanted = blockIdx.y < args.launch.rows() && blockIdx.x < tile.rows;
  int warp = warp_id();
  Vec<4> norm_weight = Vec<4>::in(args.norm_weight + 4 * lane_id());
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  auto at = [&](int i) {
    return (u64(tile.row + blockIdx.x) * VALUE_HEADS + i * WARPS + warp) * DIM + 4 * lane_id();
  };
  // All loads come before any store, so that they are in flight together.
  Vec<4> results[WARP_HEADS], gates[WARP_HEADS];
  UNROLL for (int i = 0; i < WARP_HEADS; i++) {
    if (i * WARPS + warp >= VALUE_HEADS) break;
    results[i] = Vec<4>::in(args.output + at(i));
    gates[i] = Vec<4>::in(args.gate + at(i));
  }
  UNROLL for (int i = 0; i < WARP_HEADS; i++) {
    if (i * WARPS + warp >= VALUE_HEADS) break;
    store_gated_norm(args, tile.row + blockIdx.x, i * WARPS + warp, results[i], norm_weight,
                     gates[i]);
  }
}
