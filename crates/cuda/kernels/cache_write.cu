// Norms and rotates the keys of each span, and writes them and the values to the cache.
// A warp takes one key head of one row.
#include "attention.cuh"

KERNEL(32 * WARPS, 1) {
  Span span = args.spans[blockIdx.x];
  int offset = blockIdx.y * WARPS + warp_id(), head = blockIdx.z, position = span.position + offset;
  bool wanted = blockIdx.x < args.launch.rows() && offset < span.rows;
  u32 page = wanted ? args.table(span)[position / PAGE_TOKENS] : 0;
  Rotation rotate(args, args.key_norm, 1);
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  u64 from = (u64(span.row + offset) * KEY_HEADS + head) * DIM;
  Head key = Head::load_rotary(args.keys + from), value = Head::load(args.values + from);
  rotate(key, position).cache(reinterpret_cast<CACHED*>(args.cached_keys), page, head, position);
  value.cache(reinterpret_cast<CACHED*>(args.cached_values), page, head, position);
}
