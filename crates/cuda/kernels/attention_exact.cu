// output = softmax(q Kᵀ) V in f32, by online softmax, over keys that are already in the KV cache.
//
// Grid: (query tile, rows of the tile, query head). A warp takes one query head of one row, and
// walks its keys one at a time.
#include "attention.cuh"

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  QueryTile query_tile = args.query_tiles[blockIdx.x];
  int offset = blockIdx.y * WARPS + warp_id();
  int head = blockIdx.z;
  int position = query_tile.position + offset;
  if (blockIdx.x >= args.launch.rows() || offset >= query_tile.rows) return;
  u64 row = query_tile.row + offset;
  Head query = NormRope::of_queries(args, args.scale)(Head::load_rotary(args.query(row, head)), row,
                                                      position);
  int last = BY_ROW ? args.tokens[row].last_visible : position;
  u64 result_at = (row * QUERY_HEADS + head) * RESULT_DIM;
  ValueHead latent_query = LATENT ? ValueHead::load(args.latent_queries + result_at) : ValueHead{};
  ValueHead accumulator = {};
  float row_max = SINKS ? args.sinks[head] : -INFINITE;
  float denominator = SINKS ? 1 : 0;
  for (int key_position = args.first_visible(position); key_position <= last; key_position++) {
    u32 page = args.table(query_tile)[key_position / PAGE_TOKENS];
    ValueHead value = ValueHead::load(reinterpret_cast<const float*>(args.cached_values) +
                                      f32_offset<RESULT_DIM>(page, head / GROUP, key_position));
    float score = query.dot(Head::load(reinterpret_cast<const float*>(args.cached_keys) +
                                       f32_offset(page, head / GROUP, key_position)));
    if (LATENT) score += args.scale * latent_query.dot(value);
    if (SCORE_SOFTCAP > 0) score = softcapped(score, SCORE_SOFTCAP);
    float new_max = fmaxf(row_max, score);
    float rescale = expf(row_max - new_max);
    float probability = expf(score - new_max);
    row_max = new_max;
    denominator = denominator * rescale + probability;
    UNROLL for (int p = 0; p < ValueHead::PAIRS; p++) {
      accumulator.pairs[p] = {accumulator.pairs[p].x * rescale + probability * value.pairs[p].x,
                              accumulator.pairs[p].y * rescale + probability * value.pairs[p].y};
    }
  }
  ValueHead gate = OUTPUT_GATE ? ValueHead::load(args.gate(row, head)) : ValueHead{};
  UNROLL for (int p = 0; p < ValueHead::PAIRS; p++) {
    accumulator.pairs[p].x *= (OUTPUT_GATE ? sigmoid(gate.pairs[p].x) : 1) / denominator;
    accumulator.pairs[p].y *= (OUTPUT_GATE ? sigmoid(gate.pairs[p].y) : 1) / denominator;
  }
  accumulator.store(args.output + result_at);
}
