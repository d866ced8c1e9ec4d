// The LoRA deltas of a dense matvec, which each block's extra warps compute while the others
// multiply.
//
// The shrink, x downᵀ, is divided among those warps of all blocks. A piece of it is one slice of
// one token's row times one row of `down`. Its result goes to a mailbox in global memory, where
// every block that needs it waits for it. That is much quicker than a launch of its own.
#pragma once
#include "matvec.cuh"

constexpr int ADAPTER_THREADS = ALL_THREADS - THREADS;
constexpr int SLICES = divide_up(COLUMNS, SHRINK_SLICE);
// A mailbox is 0 until it is written, so a sum of zero is sent with its sign set.
constexpr u32 MINUS_ZERO = 0x80000000;
// Nothing guarantees that all blocks run at once. After this many polls, a thread stops waiting.
constexpr int MAX_POLLS = 10000;

// Pieces are numbered by token, then by the rows of every projection's `down`, then by slice.
struct Shrink {
  const Projections& projections;
  Input input;
  u32* mailboxes;

  struct Piece {
    const float *row, *down;
    int first, end;  // Its columns. A token without an adapter has none.
  };

  INLINE int ranks_before(int projection) const {
    int ranks = 0;
    UNROLL for (int i = 0; i < MAX_PROJECTIONS; i++) {
      ranks += i < projection ? projections.each[i].lora_factors.rank : 0;
    }
    return ranks;
  }
  INLINE int ranks() const { return ranks_before(MAX_PROJECTIONS); }

  INLINE Piece piece(u32 index) const {
    int token = TOKENS == 1 ? 0 : index / SLICES / ranks();
    int vector = index / SLICES - token * ranks();
    int projection = 0;
    UNROLL for (int i = 1; i < MAX_PROJECTIONS; i++) {
      projection += vector >= ranks_before(i);
    }
    const LoraFactors& factors = projections.each[projection].lora_factors;
    int lora = factors.lora_of(token);
    int first = index % SLICES * SHRINK_SLICE;
    return {input.row(token),
            factors.down + (u64(lora) * factors.rank + vector - ranks_before(projection)) * COLUMNS,
            first, lora == NO_LORA ? 0 : min(first + SHRINK_SLICE, COLUMNS)};
  }

  // Computes this warp's pieces. The first one's factors are loaded before `await_previous`.
  INLINE void send(int tokens) const {
    int index = (warp_id() - WARPS) * gridDim.x + blockIdx.x;
    if (index >= tokens * ranks() * SLICES) await_previous();
    UNROLL_BY(1) for (; index < tokens * ranks() * SLICES; index += ADAPTER_WARPS * gridDim.x) {
      Piece mine = piece(index);
      auto load = [&](const float* from, int i) {
        return load4<ALIGNED>(from, mine.first + 128 * i + 4 * lane_id(), mine.end);
      };
      float4 factors[SHRINK_SLICE / 128];
      UNROLL for (int i = 0; i < SHRINK_SLICE / 128; i++) {
        factors[i] = NORMED ? load(mine.down, i) * load(input.norm_weight, i) : load(mine.down, i);
      }
      await_previous();
      float sum = 0;
      UNROLL for (int i = 0; i < SHRINK_SLICE / 128; i++) {
        float4 products = factors[i] * load(mine.row, i);
        sum += products.x + products.y + products.z + products.w;
      }
      u32 bits = __float_as_uint(warp_reduce(sum, Sum()));
      if (lane_id() == 0) *static_cast<volatile u32*>(mailboxes + index) = bits ? bits : MINUS_ZERO;
    }
  }

  // A piece's result, computed by one thread.
  INLINE float alone(int index) const {
    Piece late = piece(index);
    float sum = 0;
    UNROLL_BY(1) for (int i = late.first; i < late.end; i++) {
      sum += late.row[i] * late.down[i] * (NORMED ? input.norm_weight[i] : 1);
    }
    return sum;
  }

  // One element of the shrink's result, whose slices eight lanes add.
  INLINE float receive(int token, int vector) const {
    constexpr int MINE = divide_up(SLICES, 8);
    auto index_of = [&](int i) {
      return (token * ranks() + vector) * SLICES + 8 * i + lane_id() % 8;
    };
    auto exists = [&](int i) { return 8 * i + lane_id() % 8 < SLICES; };
    float sum = 0;
    for (int polls = 0; polls < MAX_POLLS; polls++) {
      bool is_whole = true;
      sum = 0;
      UNROLL for (int i = 0; i < MINE; i++) {
        u32 bits = exists(i) ? *static_cast<volatile u32*>(mailboxes + index_of(i)) : MINUS_ZERO;
        is_whole &= bits != 0;
        sum += __uint_as_float(bits);
      }
      if (is_whole) return sum;
    }
    sum = 0;
    UNROLL_BY(1) for (int i = 0; exists(i); i++)
      sum += alone(index_of(i));
    return sum;
  }
};

// The deltas of a task's rows for one token, without the factor of the RMS norm.
INLINE float* deltas_of(int task, int token) {
  return in_shared<float>(DELTAS_AT) + (task * TOKENS + token) * STRIP_ROWS;
}

// The work of the extra warps, in a block that has strips of this projection, and with GATE of the
// next.
INLINE void compute_deltas(const Shrink& shrink, int projection, int tokens) {
  const Projection& leading = shrink.projections.each[projection];
  StripRange range(leading, blockIdx.x - leading.first_block);
  constexpr int OWN = EPILOGUE == GATE ? 2 : 1;
  constexpr int BATCH_RANKS = 16;
  int thread = threadIdx.x - THREADS;
  int first_vector = shrink.ranks_before(projection);
  int vectors = shrink.ranks_before(projection + OWN) - first_vector;
  float* shrunk = in_shared<float>(SHRUNK_AT);

  // Deltas are numbered as they lie in shared memory.
  int count = tokens ? OWN * range.count * TOKENS * STRIP_ROWS : 0;
  auto token_of = [&](u32 delta) { return min(int(delta / STRIP_ROWS % TOKENS), tokens - 1); };
  auto is_up = [&](u32 delta) { return OWN > 1 && delta / (TOKENS * STRIP_ROWS) >= range.count; };
  float factors[BATCH_RANKS];
  auto load_factors = [&](u32 delta, int first) {
    const Projection& of = shrink.projections.each[projection + is_up(delta)];
    int strip = range.first + delta / (TOKENS * STRIP_ROWS) - is_up(delta) * range.count;
    int row = min(int(strip * STRIP_ROWS + delta % STRIP_ROWS), of.matrix.rows - 1);
    int lora = of.lora_factors.lora_of(token_of(delta));
    int rank = lora == NO_LORA ? 0 : of.lora_factors.rank;
    const float* up = of.lora_factors.up + (u64(lora) * rank + first) * of.matrix.rows + row;
    UNROLL for (int i = 0; i < BATCH_RANKS; i++) {
      factors[i] = first + i < rank ? __ldg(up + i * of.matrix.rows) : 0;
    }
    return rank;
  };
  int rank = thread < count ? load_factors(thread, 0) : 0;

  skip(CONVERTED);
  shrink.send(tokens);
  UNROLL_BY(1) for (int first = 0; first < tokens * vectors; first += ADAPTER_THREADS / 8) {
    int at = min(first + thread / 8, tokens * vectors - 1);
    int token = TOKENS == 1 ? 0 : at / vectors;
    float sum = shrink.receive(token, first_vector + at - token * vectors);
    shrunk[at] = warp_reduce<8>(sum, Sum());
  }
  asm volatile("bar.sync 3, %0;" ::"n"(ADAPTER_THREADS) : "memory");

  UNROLL_BY(1) for (int delta = thread; delta < count; delta += ADAPTER_THREADS) {
    if (delta != thread) rank = load_factors(delta, 0);
    const float* own = shrunk + token_of(delta) * vectors + is_up(delta) * (vectors - rank);
    float sum = 0;
    UNROLL_BY(1) for (int first = 0; first < rank; first += BATCH_RANKS) {
      if (first > 0) load_factors(delta, first);
      UNROLL for (int i = 0; i < BATCH_RANKS; i++) {
        sum += factors[i] * own[min(first + i, rank - 1)];
      }
    }
    deltas_of(0, 0)[delta] = sum;
  }
  await_block(MULTIPLIED);
}
