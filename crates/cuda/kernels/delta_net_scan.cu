// The second step of a DeltaNet prefill: carries S through a sequence's chunks, as
// delta_net_chunk.cuh defines it, and writes O to the output.
//
// Grid: (query tile, value head, SCAN_COLUMNS columns of S). The blocks at a sequence's first tile
// take all of its chunks. Columns of S are independent, so a warp takes 16 and needs nothing from
// the others. It works on the transposes of the formulas, which makes Sᵀ an accumulator of the
// tensor cores that never leaves its registers, and makes each result operand A of the next
// product.
#include "delta_net_chunk.cuh"

constexpr int THREADS = 32 * WARPS;
static_assert(16 * WARPS == SCAN_COLUMNS, "a warp for 16 columns");

struct Stage {
  ChunkFactors factors;
  ChunkValues values;
};
static_assert(sizeof(Stage) == STAGE_BYTES, "the host has another size");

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

// Moves the state past one chunk, and returns Oᵀ. `column` is the lane's first among the stage's
// values.
INLINE Accumulator<CHUNK> advance(Accumulator<DIM>& state, const Stage& stage, int column) {
  const ChunkFactors& factors = stage.factors;
  RowScales state_scales(state);
  u32 state_fragments[DIM / 16][4];
  state.to_fragments(state_fragments, state_scales.up);
  Accumulator<CHUNK> errors, results, deltas, within;
  multiply_by_rows(errors.at, state_fragments, factors.keys);
  multiply_by_rows(results.at, state_fragments, factors.queries);
  errors.for_each([&](float& x, int half, int row) {
    x = stage.values.at[row][column + 8 * half] -
        x * state_scales.down[half] * factors.decay_from_start[row];
  });

  // Δ keeps the scale of the errors until it is used.
  RowScales scales(errors);
  u32 fragments[CHUNK / 16][4];
  errors.to_fragments(fragments, scales.up);
  multiply_by_rows<true>(deltas.at, fragments, factors.solver);
  deltas.to_fragments(fragments);
  multiply_by_rows<true>(within.at, fragments, factors.scores);
  int next = 0;
  results.for_each([&](float& x, int half, int row) {
    x = x * state_scales.down[half] * factors.decay_from_start[row] +
        within.at[next / 4][next % 4] * scales.down[half];
    next++;
  });

  deltas.for_each([&](float& x, int, int row) { x *= factors.decay_to_end[row]; });
  deltas.to_fragments(fragments);
  float decay = factors.decay_from_start[CHUNK - 1];
  UNROLL for (int n = 0; n < DIM / 8; n += 2) {
    float update[2][4] = {};
    UNROLL for (int step = 0; step < CHUNK / 16; step++) {
      u32 b[4];
      load_matrices_transposed(
          b, &factors.keys[16 * step + lane_id() % 16][8 * n + lane_id() / 16 * 8]);
      mma(update[0], fragments[step], b[0], b[1]);
      mma(update[1], fragments[step], b[2], b[3]);
    }
    UNROLL for (int i = 0; i < 8; i++) {
      float& element = state.at[n + i / 4][i % 4];
      element = decay * element + update[i / 4][i % 4] * scales.down[i % 4 / 2];
    }
  }
  return results;
}

// The convolution's history after this step: the last rows of the old history and the new inputs.
INLINE void update_history(const Args& args, const QueryTile& tile, int head) {
  for (int at = threadIdx.x; at < 3 * DIM; at += THREADS) {
    float rows[TAPS - 1];
    UNROLL for (int i = 0; i < TAPS - 1; i++) {
      int row = tile.sequence_rows + i - (TAPS - 1);
      if (row >= 0) {
        rows[i] =
            args.qkv[u64(tile.row + row) * CHANNELS + first_channel(head, at / DIM) + at % DIM];
      } else {
        const float* history = args.head_state(tile.read_slot, head) + HISTORY_AT;
        rows[i] = starts_from_zero(tile) ? 0 : history[(row + TAPS - 1) * 3 * DIM + at];
      }
    }
    UNROLL for (int i = 0; i < TAPS - 1; i++) {
      args.head_state(tile.write_slot, head)[HISTORY_AT + i * 3 * DIM + at] = rows[i];
    }
  }
}

template <class T>
INLINE void request(T& to, const T& from) {
  for (int at = 16 * threadIdx.x; at < sizeof(T); at += 16 * THREADS) {
    copy16(reinterpret_cast<u8*>(&to) + at, reinterpret_cast<const u8*>(&from) + at);
  }
}

KERNEL(THREADS, 1) {
  if (blockIdx.x >= args.launch.rows()) return;
  QueryTile tile = args.query_tiles[blockIdx.x];
  if (tile.row != tile.sequence_row) return;
  int head = blockIdx.y;
  int column = 16 * warp_id() + lane_id() / 4;
  int state_column = blockIdx.z * SCAN_COLUMNS + column;
  int chunks = divide_up(tile.sequence_rows, CHUNK);
  Stage* stages = reinterpret_cast<Stage*>(shared_memory);
  auto request_chunk = [&](int index) {
    if (index < chunks) {
      const Chunk& chunk = *chunk_of(args, tile.row, blockIdx.x, index, head);
      request(stages[index % STAGES].factors, chunk.factors);
      request(stages[index % STAGES].values, chunk.values[blockIdx.z]);
    }
    commit_copies();
  };

  Accumulator<DIM> state;
  if (!starts_from_zero(tile)) {
    const float* from = args.head_state(tile.read_slot, head) + state_column;
    state.for_each([&](float& x, int half, int key) { x = from[key * DIM + 8 * half]; });
  }
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  for (int index = 0; index < STAGES - 1; index++) request_chunk(index);
  if (blockIdx.z == 0) update_history(args, tile, head);

  for (int index = 0; index < chunks; index++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    request_chunk(index + STAGES - 1);
    float* to =
        args.output + (u64(tile.row + index * CHUNK) * VALUE_HEADS + head) * DIM + state_column;
    advance(state, stages[index % STAGES], column).for_each([&](float x, int half, int row) {
      if (index * CHUNK + row < tile.sequence_rows)
        to[row * VALUE_HEADS * DIM + 8 * half] = x * QUERY_SCALE;
    });
  }
  float* to = args.head_state(tile.write_slot, head) + state_column;
  state.for_each([&](float x, int half, int key) { to[key * DIM + 8 * half] = x; });
}
