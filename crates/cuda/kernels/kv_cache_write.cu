// K[position] = RoPE(norm(key)) and V[position] = value, for the rows of each query tile.
//
// Grid: (query tile, rows of the tile, KV head). A warp takes one KV head of one row.
#include "attention.cuh"

KERNEL(32 * WARPS, 1) {
  QueryTile query_tile = args.query_tiles[blockIdx.x];
  int offset = blockIdx.y * WARPS + warp_id();
  int head = blockIdx.z;
  int position = query_tile.position + offset;
  bool wanted = blockIdx.x < args.launch.rows() && offset < query_tile.rows;
  u32 page = wanted ? args.table(query_tile)[position / PAGE_TOKENS] : 0;
  auto rotate = NormRope::of_keys(args);
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  NewPosition(args, rotate, query_tile.row + offset, head, position)
      .write(args, page, head, position);
}
