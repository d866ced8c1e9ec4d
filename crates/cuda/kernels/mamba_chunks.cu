// The first step of a Mamba-2 prefill: the convolution, the decays and each chunk's matrix P.
// mamba_chunk.cuh defines them.
//
// Grid: (BLOCK_HEADS heads of one group, chunk of the tile, query tile). The block computes the
// group's queries and keys and their products, and then its warps take turns at the heads.
#include "mamba_chunk.cuh"

constexpr int WARP_ROWS = CHUNK / WARPS;

struct Shared {
  GroupChunk group;
  float products[CHUNK][CHUNK + 1];
  float key_scales[CHUNK];
};

INLINE void convolve(Vec<4> (&rows)[WARP_ROWS], const Args& args, const QueryTile& tile, int head,
                     int at, int first) {
  int channel = channel_of(head, at);
  Vec<4> bias = args.bias ? Vec<4>::in(args.bias + channel) : Vec<4>{};
  convolution_input(args, tile, head, at)
      .convolve(rows, first, args.filters + channel * TAPS, bias);
}

// A warp's rows of the keys, or of the queries.
INLINE void prepare_rows(u16 (&to)[CHUNK][DIM + 8], float (&scales)[CHUNK],
                         const Vec<4> (&rows)[WARP_ROWS], int warp) {
  UNROLL for (int i = 0; i < WARP_ROWS; i++) {
    const float* x = rows[i].at;
    float absmax = fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3])));
    absmax = fmaxf(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(absmax))), 1e-30f);
    float factor = 1 / absmax;
    scales[warp * WARP_ROWS + i] = absmax;
    reinterpret_cast<uint2*>(to[warp * WARP_ROWS + i])[lane_id()] = {
        pack(x[0] * factor, x[1] * factor), pack(x[2] * factor, x[3] * factor)};
  }
}

// All of a head's chunk but its inputs. A lane takes one row, and for P one column.
INLINE void prepare_head(HeadChunk& to, const Shared& shared, const Args& args,
                         const QueryTile& tile, int head, int first) {
  int lane = lane_id();
  u64 at = u64(tile.sequence_row + first + lane) * HEADS + head;
  float step = first + lane < tile.sequence_rows
                   ? softplus(args.time_step[at] + args.time_step_bias[head])
                   : 0;
  float sum = to.decays.fill(args.decay_rate[head] * step);
  to.input_scales[lane] = step * shared.key_scales[lane];
  UNROLL for (int i = 0; i < CHUNK; i++) {
    float decay = __expf(__shfl_sync(ALL_LANES, sum, i) - sum);
    to.scores[i][lane] = pack(lane <= i ? shared.products[i][lane] * decay : 0, 0);
  }
}

KERNEL(32 * WARPS, 4) {
  __shared__ Shared shared;
  if (blockIdx.z >= args.launch.rows()) return;
  QueryTile tile = args.query_tiles[blockIdx.z];
  if (blockIdx.y * CHUNK >= tile.rows) return;
  int first_head = blockIdx.x * BLOCK_HEADS;
  int warp = warp_id();
  int lane = lane_id();
  int tile_offset = tile.row - tile.sequence_row;
  int first = tile_offset + blockIdx.y * CHUNK;
  // A sequence's tiles are listed last first.
  Chunk& chunk =
      chunk_of(args, tile.sequence_row, blockIdx.z + tile_offset / QUERY_TILE_ROWS, first / CHUNK);
  ProfileScope profile = await_inputs(args.launch);
  release_next();

  GroupChunk& group = shared.group;
  Vec<4> rows[WARP_ROWS];
  convolve(rows, args, tile, first_head, 4 * lane, first + warp * WARP_ROWS);
  prepare_rows(group.keys, shared.key_scales, rows, warp);
  convolve(rows, args, tile, first_head, DIM + 4 * lane, first + warp * WARP_ROWS);
  prepare_rows(group.queries, group.query_scales, rows, warp);
  for (int at = 4 * lane; at < BLOCK_HEADS * HEAD_DIM; at += 128) {
    int head = first_head + at / HEAD_DIM;
    convolve(rows, args, tile, head, 2 * DIM + at % HEAD_DIM, first + warp * WARP_ROWS);
    UNROLL for (int i = 0; i < WARP_ROWS; i++) {
      Vec<4>::in(&chunk.heads[head].inputs[warp * WARP_ROWS + i][at % HEAD_DIM]) = rows[i];
    }
  }
  __syncthreads();
  if (warp < CHUNK / 16) {
    Accumulator<CHUNK> products;
    gram_matrix(products.at, group.queries, 16 * warp, group.keys);
    products.for_each([&](float x, int half, int column) {
      shared.products[16 * warp + 8 * half + lane / 4][column] = x;
    });
  }
  __syncthreads();
  for (int head = first_head + warp; head < first_head + BLOCK_HEADS; head += WARPS) {
    prepare_head(chunk.heads[head], shared, args, tile, head, first);
  }
  if (first_head % (HEADS / GROUPS) != 0) return;
  uint4* to = reinterpret_cast<uint4*>(&chunk.groups[first_head / (HEADS / GROUPS)]);
  for (int i = threadIdx.x; i < sizeof(GroupChunk) / 16; i += 32 * WARPS) {
    to[i] = reinterpret_cast<uint4*>(&group)[i];
  }
}
