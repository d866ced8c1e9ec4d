// Shared by the matmuls on `wgmma` (Hopper), with warp specialisation. Producer warps load the
// weights and operand B into two rings. Two consumer warpgroups take turns on the tensor cores:
// each prepares its next operand A while the other multiplies.
//
// With PAIRED, the blocks of two panels form a cluster, and each multicasts half of the weights.
#pragma once
#include "matmul.cuh"
#include "matmul_prepacked.cuh"

using Stages = Ring<STAGES, STAGE_BYTES, BARRIERS_AT>;

// The warps that load weights. With few tokens, one could not start the copies fast enough.
constexpr int LOADERS = FEW_TOKENS ? 2 : 1;
// With few tokens, they keep about this many bytes in flight. More would only delay operand B.
constexpr int BYTES_IN_FLIGHT = 72 << 10;

// Whether a format's codes are bytes that have to be dequantised. A tile of them fills twice the
// registers that most formats do, so the producers give up more of theirs.
template <class Format>
constexpr bool BYTE_CODES = PANEL_FORMAT == F16 && Format::TILES == 2;

// One pair of barriers serves a chunk of all strips. With few tokens, it lies at the end of the
// first warp's buffer.
template <class Format>
struct Chunks {
  using Buffer = ChunkBuffer<Format>;

  static INLINE Barrier full(u32 chunk) {
    if (WIDE_WGMMA) return {shared_address(shared_memory) + RINGS_AT + chunk % DEPTH * 16};
    return Buffer{shared_memory + RINGS_AT + chunk % DEPTH * STRIPS * Buffer::BYTES}.arrival();
  }
  static INLINE Barrier empty(u32 chunk) { return {full(chunk).address + 8}; }
  static INLINE void await_full(u32 chunk) {
    full(chunk).await(chunk / DEPTH);
    __syncwarp();
  }

  // Nothing waits for the last few chunks, and a pair's other block may have ended.
  static INLINE void release(int chunk, int chunks) {
    if (chunk + DEPTH >= chunks) return;
    if (PAIRED && lane_id() < 2) empty(chunk).arrive_in(lane_id());
    if (!PAIRED && lane_id() == 0) empty(chunk).arrive();
  }
};

// A lane prefetches one strip. Neighbouring strips go to different blocks, since a kernel cannot
// end before its prefetches are issued, and one SM would take microseconds over a router's few
// strips.
INLINE void prefetch_next(const Args& args, int loader) {
  u32 block = blockIdx.y * gridDim.x + blockIdx.x;
  u32 strip = (lane_id() * LOADERS + loader) * gridDim.x * gridDim.y + block;
  UNROLL for (const PrefetchRange& next : args.prefetch_ranges) {
    if (strip < next.count) {
      asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                   :
                   : "l"(next.strips + u64(strip) * next.strip_bytes), "r"(u32(next.bytes)),
                     "l"(evict_first()));
    }
    strip -= next.count;
  }
}

// A lane loads one strip of one consumer. `loader` is which of the LOADERS warps this is.
template <class Format>
INLINE void load_weights(Matmul<Format>& matmul, int loader) {
  using Chunks = Chunks<Format>;
  constexpr int LANES = CONSUMERS * STRIPS / LOADERS;
  constexpr int BYTES = CONSUMERS * STRIPS * Chunks::Buffer::CONTENT_BYTES;
  constexpr int AHEAD = divide_up(BYTES_IN_FLIGHT, BYTES) + (BYTES >= BYTES_IN_FLIGHT);
  int s = lane_id() % STRIPS;
  matmul.warp = (loader * LANES + lane_id() % LANES) / STRIPS;
  auto [band, within] = matmul.ahead;
  Strip strip = matmul.strip(band, s);
  if (FEW_TOKENS) prefetch_line(strip.row_factors);
  for (int chunk = 0; chunk < matmul.chunks; chunk++, within++) {
    if (MANY_BANDS && within == matmul.band_chunks) {
      strip = matmul.strip(++band, s);
      within = 0;
    }
    if (chunk >= DEPTH) Chunks::empty(chunk).await(u32(chunk) / DEPTH - 1);
    if (FEW_TOKENS && AHEAD < DEPTH && chunk >= AHEAD) {
      Chunks::full(chunk - AHEAD).await(u32(chunk - AHEAD) / DEPTH);
    }
    Barrier full = Chunks::full(chunk);
    if (loader == 0 && lane_id() == 0) full.expect(BYTES);
    __syncwarp();
    if (lane_id() >= LANES) continue;
    u32 to = shared_address(matmul.buffer(chunk, s).start);
    const u8* from = strip.chunks + within * Format::CHUNK_BYTES;
    if (!PAIRED) {
      full.template copy<FEW_TOKENS>(to, from, Format::CHUNK_BYTES);
    } else if (lane_id() % 2 == blockIdx.x % 2) {
      full.multicast(to, from, Format::CHUNK_BYTES);
    }
    if (Format::FACTOR_BYTES) {
      full.copy(to + Format::CHUNK_BYTES, strip.column_factors + within * Format::FACTOR_BYTES,
                Format::FACTOR_BYTES);
    }
  }
  __syncwarp();
  if (FEW_TOKENS) prefetch_next(matmul.args, loader);
}

template <class Format>
INLINE void load_operands(Matmul<Format>& matmul) {
  Stages stages;
  for (int tile = 0; tile < matmul.stages(); tile++) {
    const u8* from = matmul.next_operands();
    if (tile >= STAGES) stages.await_empty(tile - STAGES);
    if (elected()) {
      stages.full(tile).expect(STAGE_BYTES);
      stages.full(tile).copy(stages.address(tile), from, STAGE_BYTES);
    }
  }
}

INLINE void release_stage(int stage) {
  if (lane_id() == 0) Stages().empty(stage).arrive();
}

#ifdef WGMMA
// Starts adding the product of four operands A for each strip and the stage at this address.
INLINE void start_multiplying(float (&sums)[STRIPS][TOKENS / 2], const u32 (&a)[STRIPS][4][4],
                              u32 stage) {
  u64 b = descriptor(stage, 16, 1024, true);
  wgmma_fence();
  UNROLL for (int i = 0; i < 4 * STRIPS; i++) {
    wgmma(sums[i % STRIPS], a[i % STRIPS][i / STRIPS], b + i / STRIPS * 2);
  }
  wgmma_commit();
}
#endif

// Adds the products of these chunks of the warp's weights. Each kernel defines it.
template <class Format>
INLINE void multiply_chunks(Matmul<Format>& matmul, int first, int end);

template <class Format>
INLINE void consume(Matmul<Format>& matmul) {
  int chunk = 0;
  do {
    int end = matmul.start_band();
    UNROLL for (int s = 0; s < STRIPS; s++) { fence_registers(matmul.accumulators[s]); }
    multiply_chunks(matmul, chunk, end);
    chunk = end;
    UNROLL for (int s = 0; s < STRIPS; s++) { fence_registers(matmul.accumulators[s]); }
  } while (matmul.finish_band());
}

// A barrier for the consumers, which returns whether any of them passed true.
INLINE bool sync_consumers(bool vote = false) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(u32(vote)), "n"(32 * CONSUMERS)
      : "memory");
  return any;
}

// The first stages were requested before any row was repacked, so the consumers copy them again.
template <class Format>
INLINE void reload_first_stages(Matmul<Format>& matmul) {
  UNROLL_BY(1) for (int stage = 0; stage < min(STAGES, matmul.stages()); stage++) {
    auto from = reinterpret_cast<const uint4*>(matmul.next_operands());
    auto to = reinterpret_cast<uint4*>(shared_memory + stage * STAGE_BYTES);
    Stages().await_full(stage);
    for (int i = threadIdx.x; i < STAGE_BYTES / 16; i += 32 * CONSUMERS) to[i] = __ldcg(from + i);
  }
  fence_async_proxy();
  sync_consumers();
}

template <class Format>
INLINE void run_block(Matmul<Format>& matmul) {
  static_assert(CONSUMERS == 8 && PRODUCERS == 4, "three warpgroups");
  matmul.prepare_format();
  if (threadIdx.x == 0) {
    UNROLL for (int chunk = 0; chunk < DEPTH; chunk++) {
      Chunks<Format>::full(chunk).init(1);
      Chunks<Format>::empty(chunk).init((1 + PAIRED) * CONSUMERS);
    }
    fence_async_proxy();
  }
  if (threadIdx.x == 32) Stages().init(1, CONSUMERS);
  if constexpr (PAIRED) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  if (int warp = matmul.warp; warp >= CONSUMERS) {
    if constexpr (!FEW_TOKENS)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(BYTE_CODES<Format> ? 24 : 40));
    // Weights depend on no earlier kernel.
    if (warp < CONSUMERS + LOADERS) load_weights(matmul, warp - CONSUMERS);
    if (warp != CONSUMERS + LOADERS) return;
    ProfileScope profile = await_inputs(matmul.args.launch);
    load_operands(matmul);
  } else {
    if constexpr (!FEW_TOKENS)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(BYTE_CODES<Format> ? 240 : 232));
    ProfileScope profile = await_inputs(matmul.args.launch);
    release_next();
    if constexpr (PREPACKED) {
      bool repacked = stage_prepacked_scales(matmul.args, matmul.tokens, matmul.row_scales());
      if (sync_consumers(repacked)) reload_first_stages(matmul);
    } else {
      matmul.stage_row_scales();
      sync_consumers();
    }
    consume(matmul);
  }
}
