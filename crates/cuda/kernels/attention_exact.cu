// Attention in f32 throughout. A warp takes one query head of one row, and one key at a time.
#include "attention.cuh"

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  Span span = args.spans[blockIdx.x];
  int offset = blockIdx.y * WARPS + warp_id(), head = blockIdx.z, position = span.position + offset;
  if (blockIdx.x >= args.launch.rows() || offset >= span.rows) return;
  u64 at = (u64(span.row + offset) * QUERY_HEADS + head) * DIM;
  Head query = Rotation(args, args.query_norm, args.scale)(Head::load_rotary(args.queries + at), position), mix = {};
  float highest = -INFINITE, total = 0;
  for (int seen = args.first_visible(position); seen <= position; seen++) {
    u64 cached = cache_offset(args.table(span)[seen / PAGE_TOKENS], head / GROUP, seen);
    Head value = Head::load(reinterpret_cast<const float*>(args.cached_values) + cached);
    float score = query.dot(Head::load(reinterpret_cast<const float*>(args.cached_keys) + cached));
    if (SCORE_SOFTCAP > 0) score = softcapped(score, SCORE_SOFTCAP);
    float peak = fmaxf(highest, score), fade = expf(highest - peak), share = expf(score - peak);
    highest = peak, total = total * fade + share;
    UNROLL for (int p = 0; p < Head::PAIRS; p++)
      mix.pairs[p] = {mix.pairs[p].x * fade + share * value.pairs[p].x, mix.pairs[p].y * fade + share * value.pairs[p].y};
  }
  UNROLL for (int p = 0; p < Head::PAIRS; p++) mix.pairs[p].x /= total, mix.pairs[p].y /= total;
  mix.store(args.output + at);
}
