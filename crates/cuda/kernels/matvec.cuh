// The memory-bound GEMM of decoding: strips of weights times up to TOKENS rows of activations.
//
// A block has a list of tasks, each one strip times one segment of the activations. A dense op has
// one segment; the experts' down projection has one per assigned expert. The chunks of all tasks
// are divided among the warps in equal, contiguous ranges. A warp has a ring of DEPTH chunks, which
// with WHOLE holds all of them. It requests the first PRELOADED before `await_inputs`.
#pragma once
#include "matvec_input.cuh"

struct Task {
  Strip strip;
  int segment;
};

// The indices of one task's `partial_products`.
struct __align__(4) Parts {
  u16 first, count;
};

template <class Format, class TaskAt>
struct Matvec {
  static constexpr int CHUNKS = chunks_in<Format>(COLUMNS);  // In one task.
  TaskAt task_at;
  int tasks, warp;
  int first, count;  // The warp's chunks.
  // The row factors of its current task and of its next. They come from DRAM, so they load early.
  float2 factors[2];

  INLINE Matvec(Tag<Format>, int tasks, TaskAt task_at)
      : task_at(task_at), tasks(tasks), warp(warp_id()) {
    u32 warp_chunks = divide_up(tasks * CHUNKS, WARPS);
    first = warp * warp_chunks;
    count = min(int(warp_chunks), tasks * CHUNKS - first);
    if (PAIRED && threadIdx.x == 0) deliveries().init(WARPS);
    buffer(0).init(DEPTH);
    if (PRELOADED) request(0);
    Format::prepare();
    UNROLL_BY(1) for (u32 task = threadIdx.x; task < tasks; task += THREADS) {
      u32 first_warp = task * CHUNKS / warp_chunks;
      u32 last_warp = (task * CHUNKS + CHUNKS - 1) / warp_chunks;
      in_shared<Parts>(PARTS_AT)[task] = {u16(task + first_warp), u16(last_warp - first_warp + 1)};
    }
    UNROLL for (int i = 1; i < PRELOADED; i++) {
      // A burst would delay the loads and stores that the previous kernel is waiting for.
      if (PACED && i < count) buffer(i - 1).template await<0>(0);
      request(i);
    }
  }

  INLINE ChunkBuffer<Format> buffer(int index) const {
    return {shared_memory + (warp * DEPTH + index) * ChunkBuffer<Format>::BYTES};
  }
  INLINE float2 factors_of(int task) const { return task_at(min(task, tasks - 1)).strip.factors(); }

  // Requests one of the warp's first DEPTH chunks.
  INLINE void request(int index) {
    u32 chunk = first + index;
    buffer(index).template request<true>(task_at(chunk / CHUNKS).strip, chunk % CHUNKS,
                                         index < count);
    ChunkBuffer<Format>::commit();
    UNROLL for (int i = 0; index == 0 && i < 2; i++) {
      factors[i] = factors_of(chunk / CHUNKS + i);
    }
  }

  // Call it after the input's loads, which would otherwise queue behind these.
  INLINE void fill_ring() {
    // Without this, the compiler would move `cp.async`s ahead of them.
    if (!HOPPER) __syncwarp();
    UNROLL for (int i = PRELOADED; i < DEPTH; i++) { request(i); }
  }

  // The main loop. Warp w's partial sum for task t goes to `partial_products(t + w)`. That index is
  // unique, because both t and w only increase along the list of chunks.
  INLINE void multiply() {
    int lane = lane_id();
    int token = lane % 4 * 2;
    int done = 0;
    int at = 0;
    int lap = 0;
    const u8* operands = shared_memory + OPERANDS_AT + lane / 4 % TOKENS * OPERAND_STRIDE;
    // The next kernel's first loads should follow this one's last.
    if (WHOLE || count <= RELEASE_LEAD) release_next();
    await_block(CONVERTED);
    for (int index = u32(first) / CHUNKS, chunk = u32(first) % CHUNKS; done < count;
         index++, chunk = 0) {
      Task task = task_at(index);
      float2 own_factors = factors[0];
      factors[0] = factors[1];
      factors[1] = factors_of(index + 2);
      // The chunks to request meanwhile belong to these two. The loop has no branch but its wait,
      // so that its bookkeeping overlaps with the arithmetic.
      Strip sooner = task_at(index + DEPTH / CHUNKS).strip;
      Strip later = task_at(index + DEPTH / CHUNKS + 1).strip;
      float sums[4] = {};
      UNROLL_BY(1) for (int end = min(CHUNKS, chunk + count - done); chunk < end; chunk++, done++) {
        u32 tile = task.segment * K_BLOCKS * 4 + chunk * Format::TILES;
        const float* scales = in_shared<float>(BLOCK_SCALES_AT) + tile / 4 * TOKENS;
        float2 scale = {scales[token % TOKENS], scales[(token + 1) % TOKENS]};
        auto refill = [&] {
          __syncwarp();
          int ahead = chunk + DEPTH % CHUNKS;
          if (!WHOLE) {
            buffer(at).template request<true>(ahead < CHUNKS ? sooner : later,
                                              ahead < CHUNKS ? ahead : ahead - CHUNKS,
                                              done + DEPTH < count);
          }
          ChunkBuffer<Format>::commit();
        };
        float products[2][4] = {};
        buffer(at).template await<DEPTH - 1>(lap);
        UNROLL for (int i = 0; i < Format::TILES; i++) {
          Format weights = buffer(at).tile(i);
          Words<8, 4> b(operands + (tile + i) * 2 * TILE_COLUMNS, lane % 4);
          // Other formats have a tile in registers by now.
          if (!Format::BY_OCTETS && i == Format::TILES - 1) refill();
          UNROLL for (int step = 0; step < 4; step++) {
            u32 a[4];
            if constexpr (Format::BY_OCTETS) {
              weights.octet_fragment(step, a);
            } else {
              weights.fragment(step, a);
            }
            mma(products[step % 2], a, b.at[2 * step], b.at[2 * step + 1]);
          }
        }
        if (Format::BY_OCTETS) refill();
        lap += at == DEPTH - 1;
        at = at == DEPTH - 1 ? 0 : at + 1;
        if (!WHOLE && count - done - 1 == RELEASE_LEAD) release_next();
        UNROLL for (int i = 0; i < 4; i++) {
          sums[i] += (products[0][i] + products[1][i]) * (i % 2 ? scale.y : scale.x);
        }
      }
      UNROLL for (int i = 0; i < 4; i++) {
        if (token + i % 2 < TOKENS) {
          deliver<STRIP_ROWS>(partial_products(index + warp) + lane / 4 * 2 + i / 2, token + i % 2,
                              sums[i] * (i / 2 ? own_factors.y : own_factors.x));
        }
      }
    }
    if constexpr (PAIRED) {
      await_deliveries();
    } else {
      await_block(MULTIPLIED);
    }
  }

  // A warp and its twin in the other block send this block as many sums as each of them has.
  INLINE void await_deliveries() const {
    int own_tasks = count > 0 ? u32(first + count - 1) / CHUNKS - u32(first) / CHUNKS + 1 : 0;
    bool gets_squares = NORMED && my_token() % SPLITS == my_split();
    int sums = own_tasks * STRIP_ROWS * TOKENS + SPLITS * gets_squares;
    if (lane_id() == 0) deliveries().expect(4 * sums);
    deliveries().await(0);
  }

  // Adds the warps' partial sums for N results, from `row` on.
  template <int N = 1>
  INLINE Vec<N> product(int task, int row, int token) const {
    Parts parts = in_shared<Parts>(PARTS_AT)[task];
    auto part = [&](int i) {
      const float* from = partial_products(parts.first + i) + first_slot(token) * STRIP_ROWS + row;
      Vec<N> sum = Vec<N>::in(from);
      if (PAIRED) sum += Vec<N>::in(from + STRIP_ROWS);
      return sum;
    };
    Vec<N> sum = part(0);
    UNROLL for (int i = 1; i < min(WARPS, CHUNKS); i++) {
      sum += i < parts.count ? part(i) : Vec<N>{};
    }
    return sum;
  }
};

// The strips that one of a projection's blocks takes.
struct StripRange {
  int first, count;

  INLINE StripRange(const Projection& projection, int block) {
    int strips = projection.matrix.strips();
    int each = divide_up(strips, projection.blocks);
    first = block * each;
    count = min(each, strips - first);
  }
};
