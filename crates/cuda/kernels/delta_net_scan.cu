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
        x * state_scales.down[half] * factors.decays.from_start[row];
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
    x = x * state_scales.down[half] * factors.decays.from_start[row] +
        within.at[next / 4][next % 4] * scales.down[half];
    next++;
  });

  update_state(state, deltas, scales, factors.keys, factors.decays);
  return results;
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
  if (int at = 4 * threadIdx.x; blockIdx.z == 0 && at < 3 * DIM) {
    convolution_input(args, tile, head, at)
        .store_history(args.head_state(tile.write_slot, head) + HISTORY_AT + at);
  }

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
