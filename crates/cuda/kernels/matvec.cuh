// The memory-bound GEMM of decoding: strips of weights times up to TOKENS rows of activations.
//
// A block has a list of tasks, each one strip times one segment of the activations. A dense op has
// one segment; the experts' down projection has one per assigned expert. The chunks of all tasks
// are divided among the warps in equal, contiguous ranges. A warp keeps DEPTH - 1 chunks in flight,
// and can start loading before `await_inputs`.
//
// Activations are converted to f16 in shared memory, with a power-of-two scale per K block of 256
// columns, so that no warp waits for a row-wide maximum.
#pragma once
#include "gemm.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int CONVERTERS = WARPS / TOKENS;

// A warp issues the next kernel's prefetch when it has this many chunks left.
constexpr int PREFETCH_LEAD = 2;

struct Task {
  Strip strip;
  int segment;
};

// Byte offsets in shared memory. The warps' rings of weight chunks come first.
struct SharedLayout {
  int operands, operand_stride, block_scales, partials;
};

template <class Format, class TaskAt>
struct Matvec {
  const SharedLayout& memory;
  TaskAt task_at;
  int chunks, k_blocks;  // In one task.
  int warp_chunks, first, count, warp;

  // The next chunk to request.
  int requested = 0;
  int ahead_task;
  int ahead_chunk;
  Strip ahead;

  INLINE Matvec(Tag<Format>, const SharedLayout& memory, int tasks, int columns, TaskAt task_at)
      : memory(memory),
        task_at(task_at),
        chunks(chunks_in<Format>(columns)),
        k_blocks(divide_up(columns, K_BLOCK)) {
    warp = warp_id();
    warp_chunks = divide_up(tasks * chunks, WARPS);
    first = warp * warp_chunks;
    count = min(warp_chunks, tasks * chunks - first);
    ahead_task = first / chunks;
    ahead_chunk = first % chunks;
    if (count > 0) ahead = task_at(ahead_task).strip;
    buffer(0).init(DEPTH);
    UNROLL for (int i = 0; i < DEPTH; i++) { request(i); }
    Format::prepare();
  }

  template <class T>
  static INLINE T* shared(int at) {
    return reinterpret_cast<T*>(shared_memory + at);
  }
  INLINE ChunkBuffer<Format> buffer(int index) const {
    return {shared_memory + (warp * DEPTH + index) * ChunkBuffer<Format>::BYTES};
  }
  INLINE float* squares() const { return shared<float>(memory.partials); }
  INLINE float* partials(int index) const {
    return squares() + (WARPS + index * STRIP_ROWS) * TOKENS;
  }

  INLINE void request(int into) {
    if (requested < count) {
      if (ahead_chunk == chunks) {
        ahead = task_at(++ahead_task).strip;
        ahead_chunk = 0;
      }
      buffer(into).template request<true>(ahead, ahead_chunk++);
      requested++;
    }
    ChunkBuffer<Format>::commit();
  }

  // The token whose activations this warp helps to convert.
  INLINE int my_token() const { return warp / CONVERTERS; }

  // Computes that token's post-norm, of which the warp has BATCH K blocks. One block stores it.
  INLINE void post_norm(const Input& input, int row, float4 (&x)[BATCH][2]) const {
    auto column_of = [&](int i) {
      return (warp % CONVERTERS + i / 2 * CONVERTERS) * K_BLOCK + i % 2 * 128 + lane_id() * 4;
    };
    NormOperands operands[2 * BATCH];
    float scale = input.prologue.load_scale();
    float squared = 0;
    UNROLL for (int i = 0; i < 2 * BATCH; i++) {
      operands[i] = load_operands<POST_NORM>(input.prologue, row, column_of(i));
      squared += squares_of(operands[i].input);
    }
    // The partial sums are not in use yet.
    squared = warp_reduce(squared, Sum());
    if (lane_id() == 0) partials(0)[warp] = squared;
    __syncthreads();
    float factor = input.prologue.factor(sum_of_converters(partials(0), my_token()));
    UNROLL for (int i = 0; i < 2 * BATCH; i++) {
      x[i / 2][i % 2] = operands[i].result(factor, scale);
      if (blockIdx.x == 0) store_result(input, row, column_of(i), x[i / 2][i % 2]);
    }
  }

  // Converts `segments` consecutive rows of `input`, from `first_row`, into that token's operand B.
  // Each is multiplied by its routing weight, if there are any. BATCH K blocks are loaded together.
  // With a POST_NORM, that is all of the warp's.
  INLINE void convert(const Input& input, int first_row, int segments,
                      const float* routing_weights) {
    int lane = lane_id();
    int token = my_token();
    float squared = 0;
    int end = PROLOGUE == POST_NORM ? CONVERTERS : segments * k_blocks;
    for (int base = warp % CONVERTERS; base < end; base += BATCH * CONVERTERS) {
      float4 x[BATCH][2], norm_weight[BATCH][2];
      float routing_weight[BATCH];
      if constexpr (PROLOGUE == POST_NORM) post_norm(input, first_row, x);
      UNROLL for (int i = 0; i < BATCH; i++) {
        int k_block = base + i * CONVERTERS;
        int segment = segments == 1 ? 0 : min(k_block / k_blocks, segments - 1);
        routing_weight[i] = routing_weights ? routing_weights[segment] : 1;
        UNROLL for (int half = 0; half < 2; half++) {
          int column = (k_block - segment * k_blocks) * K_BLOCK + half * 128 + lane * 4;
          if (PROLOGUE == GATE_ONLY) {
            x[i][half] = load_gated(input, first_row, column);
          } else if (PROLOGUE == NO_NORM) {
            x[i][half] = load4<ALIGNED>(input.row(first_row + segment), column, input.columns);
          }
          if (NORMED) {
            norm_weight[i][half] = load4<ALIGNED>(input.norm_weight, column, input.columns);
          }
        }
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        int k_block = base + i * CONVERTERS;
        if (k_block >= segments * k_blocks) break;
        if (NORMED) {
          squared += squares_of(x[i][0]) + squares_of(x[i][1]);
          x[i][0] = x[i][0] * norm_weight[i][0];
          x[i][1] = x[i][1] * norm_weight[i][1];
        }
        float absmax = fmaxf(absmax_of(x[i][0]), absmax_of(x[i][1]));
        RangeScale range(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(absmax))));
        if (lane == 0) {
          shared<float>(memory.block_scales)[k_block * TOKENS + token] =
              range.down * routing_weight[i];
        }
        UNROLL for (int half = 0; half < 2; half++) {
          // Operand B is ordered like a tile's column factors: word `pair` of reader `lane % 4`.
          int tile = k_block * 4 + half * 2 + lane / 16;
          int pair = lane % 16 / 2;
          int reader = lane % 2 * 2;
          u32* words = shared<u32>(memory.operands + token * memory.operand_stride) + tile * 32;
          float4 four = x[i][half];
          if constexpr (Format::BY_OCTETS) {
            reinterpret_cast<uint2*>(words)[lane % 16] =
                range.halves({four.x, four.z, four.y, four.w});
          } else {
            uint2 halves = range.halves(four);
            words[pair / 4 * 16 + reader * 4 + pair % 4] = halves.x;
            words[pair / 4 * 16 + reader * 4 + pair % 4 + 4] = halves.y;
          }
        }
      }
    }
    if (NORMED) {
      squared = warp_reduce(squared, Sum());
      if (lane == 0) squares()[warp] = squared;
    }
  }

  // The main loop. Warp w's partial sum for task t goes to `partials(t + w)`. That index is unique,
  // because both t and w only increase along the list of chunks.
  INLINE void multiply(const Prefetch& prefetch) {
    int lane = lane_id();
    int token = lane % 4 * 2;
    int done = 0;
    int at = 0;
    int lap = 0;
    const u8* operands =
        shared_memory + memory.operands + lane / 4 % TOKENS * memory.operand_stride;
    release_next();
    if (count <= PREFETCH_LEAD) prefetch.issue();
    __syncthreads();
    for (int index = first / chunks, chunk = first % chunks; done < count; index++, chunk = 0) {
      Task task = task_at(index);
      float2 factors = task.strip.factors();
      float sums[4] = {};
      for (int end = min(chunks, chunk + count - done); chunk < end; chunk++, done++) {
        int tile = task.segment * k_blocks * 4 + chunk * Format::TILES;
        float products[2][4] = {};
        buffer(at).template await<DEPTH - 1>(lap);
        UNROLL for (int i = 0; i < Format::TILES; i++) {
          Format weights = buffer(at).tile(i);
          Words<8, 4> b(operands + (tile + i) * 2 * TILE_COLUMNS, lane % 4);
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
        __syncwarp();
        request(at);
        if (++at == DEPTH) {
          at = 0;
          lap++;
        }
        if (count - done - 1 == PREFETCH_LEAD) prefetch.issue();
        const float* scales = shared<float>(memory.block_scales) + tile / 4 * TOKENS;
        UNROLL for (int i = 0; i < 4; i++) {
          sums[i] += (products[0][i] + products[1][i]) * scales[(token + i % 2) % TOKENS];
        }
      }
      UNROLL for (int i = 0; i < 4; i++) {
        if (token + i % 2 < TOKENS) {
          partials(index + warp)[(token + i % 2) * STRIP_ROWS + lane / 4 * 2 + i / 2] =
              sums[i] * (i / 2 ? factors.y : factors.x);
        }
      }
    }
    __syncthreads();
  }

  // Adds the warps' partial sums for one result.
  INLINE float product(int task, int row, int token) const {
    float sum = 0;
    for (int part = task * chunks / warp_chunks; part * warp_chunks < (task + 1) * chunks; part++) {
      sum += partials(task + part)[token * STRIP_ROWS + row];
    }
    return sum;
  }

  static INLINE float sum_of_converters(const float* of_warps, int token) {
    float sum = 0;
    UNROLL for (int part = 0; part < CONVERTERS; part++) {
      sum += of_warps[token * CONVERTERS + part];
    }
    return sum;
  }

  INLINE float norm_factor(const Input& input, int token) const {
    return NORMED ? input.norm_factor(sum_of_converters(squares(), token)) : 1;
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
