// The first step of a DeltaNet prefill: the convolution, the L2 norms, and each chunk's matrices T
// and P. delta_net_chunk.cuh defines them.
//
// Grid: (value head, chunk of the tile, query tile). A block builds one `Chunk` in shared memory,
// and then copies it to the workspace.
#include "delta_net_chunk.cuh"

constexpr int WARP_ROWS = CHUNK / WARPS;
static_assert(WARPS == 4, "two warps for A, and two for P");

struct Shared {
  Chunk chunk;
  float transposed_a[CHUNK][CHUNK + 4];
  float log_decay[CHUNK], beta[CHUNK];
  // q[i]·k[i] in f32. In a head that forgets at once, a row's whole result is a multiple of this,
  // so the norm after it would magnify the error of f16 wherever it is near 0.
  float own_scores[CHUNK];
};
static_assert(sizeof(Shared) <= 48 << 10, "static shared memory");

// β and the running sum of the log decays. A lane takes one row.
INLINE void compute_gates(Shared& shared, const Args& args, const QueryTile& tile, int head,
                          int first) {
  int lane = lane_id();
  bool exists = first + lane < tile.sequence_rows;
  u64 at = u64(tile.sequence_row + first + lane) * VALUE_HEADS + head;
  shared.log_decay[lane] =
      shared.chunk.factors.decays.fill(exists ? Decay(args, head).log_of(args.alpha[at]) : 0);
  shared.beta[lane] = exists ? sigmoid(args.beta[at]) : 0;
}

// Sixteen rows of A, in warps 0 and 1, or of P.
INLINE void compute_scores(Shared& shared, int warp) {
  ChunkFactors& factors = shared.chunk.factors;
  int lane = lane_id();
  int first_row = warp % 2 * 16;
  float dots[CHUNK / 8][4] = {};
  gram_matrix(dots, warp < 2 ? factors.keys : factors.queries, first_row, factors.keys);
  UNROLL for (int at = 0; at < CHUNK / 2; at++) {
    int i = first_row + lane / 4 + at % 4 / 2 * 8;
    int j = at / 4 * 8 + lane % 4 * 2 + at % 2;
    float product = j == i ? shared.own_scores[i] : dots[at / 4][at % 4];
    float score = j <= i ? product * __expf(shared.log_decay[i] - shared.log_decay[j]) : 0;
    if (warp < 2) {
      shared.transposed_a[j][i] = shared.beta[i] * score;
    } else {
      factors.scores[i][j] = pack(score, 0);
    }
  }
}

// T, by forward substitution in f32. A lane takes one column.
INLINE void solve(Shared& shared) {
  int lane = lane_id();
  float column[CHUNK];
  UNROLL for (int i = 0; i < CHUNK; i++) { column[i] = i == lane ? shared.beta[lane] : 0; }
  UNROLL for (int j = 0; j < CHUNK; j++) {
    shared.chunk.factors.solver[j][lane] = pack(column[j], 0);
    UNROLL for (int i = j + 1; i < CHUNK; i++) {
      column[i] -= shared.transposed_a[j][i] * column[j];
    }
  }
}

KERNEL(32 * WARPS, 4) {
  __shared__ Shared shared;
  if (blockIdx.z >= args.launch.rows()) return;
  QueryTile tile = args.query_tiles[blockIdx.z];
  if (blockIdx.y * CHUNK >= tile.rows) return;
  int head = blockIdx.x;
  int warp = warp_id();
  int column = 4 * lane_id();
  int tile_offset = tile.row - tile.sequence_row;
  int first = tile_offset + blockIdx.y * CHUNK;
  ProfileScope profile = await_inputs(args.launch);
  release_next();

  ChunkFactors& factors = shared.chunk.factors;
  if (warp == 0) compute_gates(shared, args, tile, head, first);
  UNROLL for (int part = 0; part < 3; part++) {
    Vec<4> rows[WARP_ROWS];
    const float* filters = args.convolution + (first_channel(head, part) + column) * TAPS;
    convolution_input(args, tile, head, part * DIM + column)
        .convolve(rows, first + warp * WARP_ROWS, filters);
    UNROLL for (int i = 0; i < WARP_ROWS; i++) {
      int row = warp * WARP_ROWS + i;
      // Until the values come, their place holds the queries in f32.
      Vec<4>& value =
          Vec<4>::in(&shared.chunk.values[column / SCAN_COLUMNS].at[row][column % SCAN_COLUMNS]);
      float* x = rows[i].at;
      if (part < 2) {
        float factor = inverse_length(rows[i]);
        UNROLL for (int j = 0; j < 4; j++) { x[j] *= factor; }
        *reinterpret_cast<uint2*>(&(part ? factors.keys : factors.queries)[row][column]) = {
            pack(x[0], x[1]), pack(x[2], x[3])};
      }
      if (part == 1) {
        float own_score = warp_reduce(dot(value, rows[i]), Sum());
        if (column == 0) shared.own_scores[row] = own_score;
      } else {
        value = rows[i];
      }
    }
  }
  __syncthreads();
  compute_scores(shared, warp);
  __syncthreads();
  if (warp == 0) solve(shared);
  __syncthreads();

  // A sequence's tiles are listed last first.
  int first_tile = blockIdx.z + tile_offset / QUERY_TILE_ROWS;
  uint4* to =
      reinterpret_cast<uint4*>(chunk_of(args, tile.sequence_row, first_tile, first / CHUNK, head));
  for (int i = threadIdx.x; i < sizeof(Chunk) / 16; i += 32 * WARPS) {
    to[i] = reinterpret_cast<uint4*>(&shared.chunk)[i];
  }
}
