// output[row] = scale * table[token of row], dequantised to f32.
//
// A block takes one row. Four threads take each tile of 64 columns.
#include "batch.cuh"
#include "weights.cuh"

struct Args {
  LaunchHeader launch;
  Matrix table;
  const Token* tokens;
  const u32* previous;  // The tokens that the previous step sampled.
  float* output;
  float scale;
  int columns;
  u32 last_token, padding;
};

KERNEL(256, 1) {
  using Format = FORMAT;
  bool wanted = blockIdx.x < args.launch.rows();
  u32 id = args.tokens[blockIdx.x].id;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  int token = id < PREVIOUS_OUTPUT ? id : min(args.previous[id - PREVIOUS_OUTPUT], args.last_token);
  int row = token % STRIP_ROWS;
  int quarter = threadIdx.x % 4;
  Strip strip = args.table.strip(token / STRIP_ROWS);
  float factor = reinterpret_cast<const float*>(strip.row_factors)[row];
  for (int tile = threadIdx.x / 4; tile * TILE_COLUMNS < args.columns; tile += 64) {
    Format weights = strip.tile<Format>(tile, row / 2 * 4 + quarter);
    UNROLL for (int i = 0; i < 16; i++) {
      int column = tile * TILE_COLUMNS + i / 2 * 8 + quarter * 2 + i % 2;
      float weight = row % 2 ? weights.exact(i / 2, 1, i % 2) : weights.exact(i / 2, 0, i % 2);
      if (column < args.columns) {
        args.output[u64(blockIdx.x) * args.columns + column] = weight * factor * args.scale;
      }
    }
  }
}
