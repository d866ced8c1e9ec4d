// Shared by the chunked prefills of DeltaNet and Mamba-2. In both, one kernel prepares all chunks
// of CHUNK rows in parallel, and a scan then carries the state through them on the tensor cores.
// The file that includes this defines DIM, the width of a key, and the TAPS of its convolution.
#pragma once
#include "recurrent.cuh"

static_assert(CHUNK == 32, "a lane for each row");
// A decay below e^this is as good as none. The bound keeps the running sum small, and so precise.
constexpr float MIN_LOG_DECAY = -40;

// A sequence's chunks follow each other in the workspace. Adding the index of its first tile leaves
// room for the partly filled last chunks of the sequences before it.
INLINE u64 chunk_index(int sequence_row, int first_tile, int chunk) {
  return sequence_row / CHUNK + first_tile + chunk;
}

// How the state decays within a chunk.
struct Decays {
  float from_start[CHUNK], to_end[CHUNK];

  // A lane gives its row's log decay, and gets the running sum.
  INLINE float fill(float log_decay) {
    float sum = log_decay < MIN_LOG_DECAY ? MIN_LOG_DECAY : log_decay;
    UNROLL for (int distance = 1; distance < CHUNK; distance *= 2) {
      float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane_id() >= distance) sum += earlier;
    }
    from_start[lane_id()] = __expf(sum);
    to_end[lane_id()] = __expf(__shfl_sync(ALL_LANES, sum, CHUNK - 1) - sum);
    return sum;
  }
};

// Four channels of a causal convolution's input: in the step's first row of a sequence, and in the
// oldest row of its history, which is null if that is zero.
struct ConvolutionInput {
  const float *rows, *history;
  int row_stride, history_stride, count;

  // Rows before the step's first are negative, and those past its last are zero.
  template <int N>
  INLINE Vec<N> at(int row) const {
    const float* from =
        row < 0 ? history + (row + TAPS - 1) * history_stride : rows + u64(row) * row_stride;
    return (row < 0 ? history != nullptr : row < count) ? Vec<N>::in(from) : Vec<N>{};
  }

  // silu(convolution) of ROWS rows from `first`.
  template <int ROWS>
  INLINE void convolve(Vec<4> (&results)[ROWS], int first, const float* filters,
                       Vec<4> bias = {}) const {
    Vec<4> inputs[TAPS - 1 + ROWS];
    UNROLL for (int i = 0; i < TAPS - 1 + ROWS; i++) {
      inputs[i] = at<4>(first + i - (TAPS - 1));
    }
    UNROLL for (int j = 0; j < 4; j++) {
      Vec<TAPS> filter = Vec<TAPS>::in(filters + j * TAPS);
      UNROLL for (int i = 0; i < ROWS; i++) {
        Vec<TAPS> window = {inputs[i].at[j], inputs[i + 1].at[j], inputs[i + 2].at[j],
                            inputs[i + 3].at[j]};
        results[i].at[j] = first + i < count ? silu(dot(window, filter) + bias.at[j]) : 0;
      }
    }
  }

  // Writes the history after this step, which may take the place of the one before.
  INLINE void store_history(float* to) const {
    Vec<4> last[TAPS - 1];
    UNROLL for (int i = 0; i < TAPS - 1; i++) { last[i] = at<4>(count + i - (TAPS - 1)); }
    UNROLL for (int i = 0; i < TAPS - 1; i++) { Vec<4>::in(to + i * history_stride) = last[i]; }
  }
};

// sums += a Bᵀ, where `a` holds 16 rows as STEPS fragments, and B is CHUNK rows in shared memory.
// If B is lower TRIANGULAR, its zero corner is skipped.
template <bool TRIANGULAR = false, int STEPS, int STRIDE>
INLINE void multiply_by_rows(float (&sums)[CHUNK / 8][4], const u32 (&a)[STEPS][4],
                             const u16 (&rows)[CHUNK][STRIDE]) {
  int lane = lane_id();
  UNROLL for (int step = 0; step < STEPS; step++) {
    UNROLL for (int n = TRIANGULAR ? 2 * step : 0; n < CHUNK / 8; n += 2) {
      u32 b[4];
      load_matrices(b, &rows[8 * n + lane / 16 * 8 + lane % 8][16 * step + lane / 8 % 2 * 8]);
      mma(sums[n], a[step], b[0], b[1]);
      mma(sums[n + 1], a[step], b[2], b[3]);
    }
  }
}

// The products of 16 rows of `rows`, from `first`, with every key.
template <int STRIDE>
INLINE void gram_matrix(float (&dots)[CHUNK / 8][4], const u16 (&rows)[CHUNK][STRIDE], int first,
                        const u16 (&keys)[CHUNK][STRIDE]) {
  u32 a[DIM / 16][4];
  UNROLL for (int step = 0; step < DIM / 16; step++) {
    load_matrices(a[step], &rows[first + lane_id() % 16][16 * step + lane_id() / 16 * 8]);
  }
  multiply_by_rows(dots, a, keys);
}

// An accumulator of 16 rows and N columns. Element [n][i] is in row `lane / 4 + i / 2 * 8` and
// column `8 * n + lane % 4 * 2 + i % 2`.
template <int N>
struct Accumulator {
  float at[N / 8][4] = {};

  // Calls `visit(element, half, column)`, where `half` says which of the lane's two rows it is in.
  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL for (int i = 0; i < N / 2; i++) {
      visit(at[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
    }
  }

  // Rounds it to f16 as operand A, with each row multiplied by its entry in `factors`.
  INLINE void to_fragments(u32 (&a)[N / 16][4], const float (&factors)[2] = {1, 1}) const {
    UNROLL for (int i = 0; i < N / 4; i++) {
      const float* pair = &at[i / 2][i % 2 * 2];
      a[i / 4][i % 4] = pack(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
  }
};

// For each of a lane's two rows, the power of two that brings its largest element to about 2^8, and
// the inverse. Values can exceed f16's range, and 2^8 leaves room for sums of CHUNK of them.
struct RowScales {
  float up[2], down[2];

  template <int N>
  INLINE RowScales(Accumulator<N>& rows) {
    float absmax[2] = {};
    rows.for_each([&](float x, int half, int) { absmax[half] = fmaxf(absmax[half], fabsf(x)); });
    UNROLL for (int half = 0; half < 2; half++) {
      u32 exponent = max(__float_as_uint(warp_reduce<4>(absmax[half], Max())) >> 23, 9u);
      up[half] = __uint_as_float((262 - exponent) << 23);
      down[half] = __uint_as_float((exponent - 8) << 23);
    }
  }
};

// Moves Sᵀ to the end of a chunk, whose rows add `deltas`, scaled by `scales`, along their keys.
template <int STRIDE>
INLINE void update_state(Accumulator<DIM>& state, Accumulator<CHUNK> deltas,
                         const RowScales& scales, const u16 (&keys)[CHUNK][STRIDE],
                         const Decays& decays) {
  u32 fragments[CHUNK / 16][4];
  deltas.for_each([&](float& x, int, int row) { x *= decays.to_end[row]; });
  deltas.to_fragments(fragments);
  float decay = decays.from_start[CHUNK - 1];
  UNROLL for (int n = 0; n < DIM / 8; n += 2) {
    float update[2][4] = {};
    UNROLL for (int step = 0; step < CHUNK / 16; step++) {
      u32 b[4];
      load_matrices_transposed(b, &keys[16 * step + lane_id() % 16][8 * n + lane_id() / 16 * 8]);
      mma(update[0], fragments[step], b[0], b[1]);
      mma(update[1], fragments[step], b[2], b[3]);
    }
    UNROLL for (int i = 0; i < 8; i++) {
      float& element = state.at[n + i / 4][i % 4];
      element = decay * element + update[i / 4][i % 4] * scales.down[i % 4 / 2];
    }
  }
}

// The block starts copying `from` to shared memory.
template <class T>
INLINE void request(T& to, const T& from) {
  copy_bytes<sizeof(T), 32 * WARPS>(reinterpret_cast<u8*>(&to), reinterpret_cast<const u8*>(&from));
}
