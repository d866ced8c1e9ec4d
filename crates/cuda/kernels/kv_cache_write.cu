// K[position] = RoPE(norm(key)) and V[position] = value, for the rows of each query tile.
//
// Grid: (query tile, rows of the tile, KV heads). A warp takes WARP_HEADS heads of one row, which
// share their angles and whose loads are in flight together.
#include "attention.cuh"

KERNEL(32 * WARPS, 1) {
  QueryTile query_tile = args.query_tiles[blockIdx.x];
  int offset = blockIdx.y * WARPS + warp_id();
  int first_head = blockIdx.z * WARP_HEADS;
  int position = query_tile.position + offset;
  bool wanted = blockIdx.x < args.launch.rows() && offset < query_tile.rows;
  u32 page = wanted ? args.table(query_tile)[position / PAGE_TOKENS] : 0;
  auto rotate = NormRope::of_keys(args);
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  NewPosition heads[WARP_HEADS];
  UNROLL for (int i = 0; i < WARP_HEADS; i++) {
    heads[i] = NewPosition(args, rotate, query_tile.row + offset, first_head + i, position);
  }
  UNROLL for (int i = 0; i < WARP_HEADS; i++) {
    heads[i].write(args, page, first_head + i, position);
  }
}
