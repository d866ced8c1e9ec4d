// A matmul's arguments, and its shared memory. matmul.cuh explains the terms.
#pragma once
#include "gemm.cuh"
#include "panel.cuh"
#include "prepack.cuh"

// A panel whose rows are all assigned to one expert.
struct ExpertPanel {
  int expert, rows;
};

// The leading bytes of each strip of a weight that the next GEMM reads. DRAM would idle for
// microseconds between two kernels, so the first prefetches these into L2 near its end.
struct PrefetchRange {
  const u8* strips;
  u32 strip_bytes, count;
  u64 bytes;  // Of each strip.
};

struct Args {
  LaunchHeader launch;
  Projections projections;
  PrefetchRange prefetch_ranges[MAX_PROJECTIONS];
  const u8* panels;
  const float* row_scales;
  const ExpertPanel* expert_panels;  // Null for a dense op.
  u64 split_stride;                  // Floats between a band's partial results.
  int stages;                        // The stages of a panel.
  int spans[MAX_PROJECTIONS];        // The K blocks that a block of each projection takes.
  int band_length;  // The K blocks of a band in the list, perhaps with padding at the end.
  int splits;       // The most blocks that share a band.
  int padding;
  // With PREPACKED, how the panel was written, and its rows in f32.
  Prepack prepacked;
  Input input;
  Prepack prepack;  // Of the result of a GATE or ACTIVATE.
};

constexpr int THREADS = 32 * WARPS;
// The warps that multiply. Any others only load.
constexpr int CONSUMERS = WARPS - PRODUCERS;
// With few tokens there is one panel, each weight is read once, and the kernel is memory-bound.
constexpr bool FEW_TOKENS = TOKENS < 128;
// Shared memory holds, in order: the stages of operand B, the panel's row scales, two barriers per
// stage, and each warp's ring of weight chunks.
constexpr int ROW_SCALES_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = ROW_SCALES_AT + 4 * TOKENS;
constexpr int RINGS_AT = BARRIERS_AT + 16 * STAGES;
// In the wide `wgmma` kernels, the rings' place is taken by two barriers for each chunk, and then
// by the chunks without gaps. `wgmma` needs f16 weights so, and aligned copies are faster.
constexpr bool WIDE_WGMMA = PRODUCERS > 0 && !FEW_TOKENS;
constexpr int CHUNKS_AT = (RINGS_AT + 16 * DEPTH + 127) / 128 * 128;
