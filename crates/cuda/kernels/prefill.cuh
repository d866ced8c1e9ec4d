// What both kernels of prefill attention share. A block takes one query head of one span, whose keys
// are in the cache already, KEYS at a time. The host lists the spans that see the most keys first.
#pragma once
#include "flash.cuh"

struct Prefill {
  static constexpr int PAGES = KEYS / PAGE_TOKENS;
  const Args& args;
  Span span;
  int head;
  int low, high;  // The positions that any row sees.

  static INLINE bool wanted(const Args& args) { return blockIdx.x / QUERY_HEADS < args.launch.rows(); }

  INLINE Prefill(const Args& args) : args(args), span(args.spans[blockIdx.x / QUERY_HEADS]), head(blockIdx.x % QUERY_HEADS) {
    low = args.first_visible(span.position), high = span.position + span.rows;
  }

  INLINE int first_key() const { return low / KEYS * KEYS; }
};

// One warp's rows of the span.
template <int ROWS> struct Queries {
  const Prefill& block;
  int first_row, earliest, latest;
  Flash<ROWS / 16, KEYS> flash;

  INLINE Queries(const Prefill& block, int warp)
      : block(block), first_row(warp * ROWS), earliest(block.span.position + first_row), latest(earliest + ROWS - 1) {}

  INLINE u64 at(int row) const { return (u64(block.span.row + min(first_row + row, block.span.rows - 1)) * QUERY_HEADS + block.head) * DIM; }

  INLINE void load(u8* heads, const Rotation& rotate) const {
    for (int base = 0; base < ROWS; base += 16) {
      Head loaded[16];
      UNROLL for (int i = 0; i < 16; i++) loaded[i] = Head::load_rotary(block.args.queries + at(base + i));
      UNROLL for (int i = 0; i < 16; i++) rotate(loaded[i], earliest + base + i).store(shared_head(heads, base + i));
    }
  }

  // Masks the scores of the keys from `first` on, where that is needed, and makes shares of them.
  template <class ValueShifts> INLINE void weigh(int first, const ValueShifts& values) {
    const Args& args = block.args;
    flash.softcap();
    if (first + KEYS - 1 > earliest || first < args.first_visible(latest))
      flash.mask([&](int row) { return int2{args.first_visible(earliest + row) - first, earliest + row - first}; });
    flash.soften(values);
  }

  INLINE void store() const {
    UNROLL for (int i = 0; i < ROWS / 8; i++) {
      int t = i / 2, half = i % 2, row = 8 * i + lane_id() / 4;
      float factor = 1 / flash.row_total(t, half);
      if (first_row + row >= block.span.rows) continue;
      float2* to = reinterpret_cast<float2*>(block.args.output + at(row)) + lane_id() % 4;
      UNROLL for (int n = 0; n < DIM / 8; n++) to[4 * n] = {flash.mix[t][n][2 * half] * factor, flash.mix[t][n][2 * half + 1] * factor};
    }
  }
};
