// What a `wgmma` matmul of one panel does in place of pack_input.cu, if its input is PREPACKED
// (prepack.cuh): it works out the rows' scales, and packs again any row that did not fit f16.
//
// Every block repairs such a row, and all write the same bytes.
#pragma once
#include "matmul_args.cuh"

// A warp packs a row with a scale, and returns the factor that undoes that.
INLINE float repack_row(const Args& args, int token) {
  const Prepack& packed = args.prepacked;
  int columns = args.projections.columns;
  auto load = [&](int column) {
    float4 x = load4<true>(args.input.row(token), column, columns);
    return packed.norm_weight ? x * load4<true>(packed.norm_weight, column, columns) : x;
  };
  float absmax = 0;
  UNROLL_BY(8) for (int column = 4 * lane_id(); column < columns; column += 128) {
    absmax = fmaxf(absmax, absmax_of(load(column)));
  }
  RangeScale range(warp_reduce(absmax, Max()));
  UNROLL_BY(2) for (int column = 4 * lane_id(); column < columns; column += 256) {
    float4 x[2] = {load(column), load(column + 128)};
    UNROLL for (int i = 0; i < 2; i++) {
      *reinterpret_cast<uint2*>(packed.address(token, column + 128 * i)) = range.halves(x[i]);
    }
  }
  return range.down;
}

// The consumers write the rows' scales to shared memory. It returns whether this warp repacked any.
INLINE bool stage_prepacked_scales(const Args& args, int tokens, float* row_scales) {
  constexpr int ROW_THREADS = 32 * CONSUMERS / TOKENS;
  const Prepack& packed = args.prepacked;
  int token = min(int(threadIdx.x) / ROW_THREADS, tokens - 1);
  bool leads = threadIdx.x == token * ROW_THREADS;
  RowRange range = packed.ranges[token];
  float scale = 1;
  if (packed.norm_weight) {
    int parts = args.projections.columns / SQUARES_COLUMNS;
    float squares = 0;
    for (int first = threadIdx.x % ROW_THREADS; first < parts; first += 8 * ROW_THREADS) {
      UNROLL for (int i = 0; i < 8; i++) {
        int part = first + i * ROW_THREADS;
        squares += part < parts ? packed.squares[token * parts + part] : 0;
      }
    }
    squares = warp_reduce<ROW_THREADS>(squares, Sum());
    scale = args.input.norm_factor(squares);
  }
  u32 misfits = __ballot_sync(ALL_LANES, leads && !range.fits_f16());
  for (u32 left = misfits; left; left &= left - 1) {
    int lane = __ffs(left) - 1;
    float down = repack_row(args, __shfl_sync(ALL_LANES, token, lane));
    if (lane_id() == lane) scale *= down;
  }
  if (leads) row_scales[token] = scale;
  // Bulk copies will read what was repacked.
  if (misfits) asm volatile("fence.acq_rel.gpu; fence.proxy.async;" ::: "memory");
  return misfits;
}
