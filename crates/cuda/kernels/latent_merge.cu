// Merges the KV splits of latent_attention.cu, in a fixed order.
//
// Grid: (query, query tile, 64 elements of the result). Warps take turns at the splits.
#include "latent.cuh"

constexpr int WARP_SPLITS = divide_up(SPLITS, WARPS);

KERNEL(32 * WARPS, 1) {
  __shared__ Vec<2> of_warp[WARPS][32];
  QueryTile tile = args.query_tiles[blockIdx.y];
  bool wanted = blockIdx.y < args.launch.rows() && blockIdx.x < tile.rows * QUERY_HEADS;
  int splits = wanted ? KvSplits(tile).count : 1;
  int warp = warp_id();
  int element = 64 * blockIdx.z + 2 * lane_id();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (splits == 1) return;

  const Partial* partials = partials_of(args, blockIdx.y, blockIdx.x);
  Vec<2> accumulators[WARP_SPLITS], stats[WARP_SPLITS];
  float row_max = NO_SCORE;
  UNROLL for (int i = 0; i < WARP_SPLITS; i++) {
    const Partial& partial = partials[min(i * WARPS + warp, splits - 1)];
    accumulators[i] = Vec<2>::in(partial.accumulator + element);
    stats[i] = Vec<2>::in(&partial.row_max);
    row_max = fmaxf(row_max, stats[i].at[0]);
  }
  row_max = block_reduce(row_max, Max());
  Vec<2> sum = {};
  float denominator = 0;
  UNROLL for (int i = 0; i < WARP_SPLITS; i++) {
    float weight = i * WARPS + warp < splits ? fast_exp2(stats[i].at[0] - row_max) : 0;
    sum += {weight * accumulators[i].at[0], weight * accumulators[i].at[1]};
    denominator += weight * stats[i].at[1];
  }
  of_warp[warp][lane_id()] = sum;
  denominator = block_reduce(lane_id() ? 0 : denominator, Sum());
  if (warp > 0) return;
  UNROLL for (int other = 1; other < WARPS; other++) { sum += of_warp[other][lane_id()]; }
  Vec<2>::in(args.output + (u64(tile.row) * QUERY_HEADS + blockIdx.x) * RESULT_DIM + element) = {
      sum.at[0] / denominator, sum.at[1] / denominator};
}
