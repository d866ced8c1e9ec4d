// One work tile of a tensor-core convolution: the loading of its patches, and its epilogue. The
// input is f16, with a multiple of 8 channels.
#pragma once
#include "convolution.cuh"

constexpr int TILE_STRIPS = 8;
constexpr int TILE_WIDTH = 8;
constexpr int HALO = divide_up(SIZE, STRIDE) - 1;
constexpr int PATCH_WIDTH = TILE_WIDTH + HALO;
constexpr int PATCH_PIXELS = PATCH_WIDTH * (TILE_ROWS + HALO);
// A patch is 8 planes, each with 8 channels of every pixel. An odd plane length avoids bank
// conflicts.
constexpr int PLANE_BYTES = 16 * (PATCH_PIXELS | 1);
constexpr int PATCH_BYTES = 8 * PLANE_BYTES;
// Normalised values fit f16 without scaling.
constexpr float OPERAND_SCALE = NORMED ? 1 : HALF_SCALE;

// These read and write two consecutive channels, or only the first unless `both`.
template <class T>
INLINE float2 read2(const T* at, bool both) {
  if constexpr (!EVEN_OUTPUTS) {
    return {read(at), both ? read(at + 1) : 0};
  } else if constexpr (sizeof(T) == 4) {
    return *reinterpret_cast<const float2*>(at);
  } else {
    return {unpack(*reinterpret_cast<const u32*>(at), 0) / HALF_SCALE,
            unpack(*reinterpret_cast<const u32*>(at), 1) / HALF_SCALE};
  }
}
template <class T>
INLINE void write2(T* at, float2 values, bool both) {
  if constexpr (!EVEN_OUTPUTS) {
    write(at, values.x);
    if (both) write(at + 1, values.y);
  } else if constexpr (sizeof(T) == 4) {
    *reinterpret_cast<float2*>(at) = values;
  } else {
    *reinterpret_cast<u32*>(at) = pack(values.x * HALF_SCALE, values.y * HALF_SCALE);
  }
}

// Numbers a launch's work tiles so that those which read the same pixels are consecutive.
struct TileScheduler {
  int height, width;  // Of the output, or of one parity of it.
  u32 blocks, columns, tiles, count;

  INLINE TileScheduler(const Args& args)
      : height(args.to.height >> UPSAMPLE), width(args.to.width >> UPSAMPLE) {
    blocks = divide_up(args.filter.strips(), TILE_STRIPS);
    columns = divide_up(width, TILE_WIDTH);
    tiles = PARITIES * columns * divide_up(height, TILE_ROWS);
    count = blocks * tiles * args.to.images;
  }
};

struct WorkTile {
  const Args& args;
  const TileScheduler& scheduler;
  int first_strip, image, tile, parity, top, left;

  INLINE WorkTile(const Args& args, const TileScheduler& scheduler, u32 index)
      : args(args), scheduler(scheduler) {
    first_strip = index % scheduler.blocks * TILE_STRIPS;
    index /= scheduler.blocks;
    image = index / scheduler.tiles;
    tile = index %= scheduler.tiles;
    parity = index % PARITIES;
    index /= PARITIES;
    top = index / scheduler.columns * TILE_ROWS;
    left = index % scheduler.columns * TILE_WIDTH;
  }

  // A warp past the last strip repeats it, and stores nothing.
  INLINE Strip strip(int warp) const {
    return args.filter.strip(min(first_strip + warp, args.filter.strips() - 1), parity);
  }

  // The epilogue: adds the bias and residual, stores, and sums moments for the next group norm. A
  // lane has two consecutive channels of two adjacent pixels in each row of the tile.
  INLINE void store(float (&accumulators)[4 * TILE_ROWS], int warp) const {
    constexpr int BATCH = TILE_ROWS;  // Pixels whose residuals are in flight together.
    const ImageShape& to = args.to;
    int channel = (first_strip + warp) * STRIP_ROWS + lane_id() / 4 * 2;
    int column = lane_id() % 4 * 2;
    int rows = min(TILE_ROWS, scheduler.height - top);
    int columns = min(TILE_WIDTH, scheduler.width - left);
    if (first_strip + warp >= args.filter.strips()) return;
    bool both = channel + 1 < to.channels;
    auto inside = [&](int i) {
      return WHOLE_TILES || (i / 2 < rows && column + i % 2 < columns && channel < to.channels);
    };
    float2 factors = strip(warp).factors();
    float2 bias = {};
    if (args.bias) {
      bias = {args.bias[min(channel, to.channels - 1)],
              args.bias[min(channel + 1, to.channels - 1)]};
    }
    u64 first =
        to.at(image, (top << UPSAMPLE) + parity / 2, ((left + column) << UPSAMPLE) + parity % 2) +
        channel;
    // From one of a lane's pixels to the next: along the row, then down and back.
    u32 along = to.channels << UPSAMPLE;
    u32 steps[2] = {along, along * (to.width - 1)};
    const RESIDUAL* residual = args.residual + first;
    OUTPUT* output = args.output + first;

    MomentSums low, high;
    UNROLL for (int base = 0; base < 2 * TILE_ROWS; base += BATCH) {
      UNROLL for (int i = base; i < base + BATCH; residual += steps[i++ % 2]) {
        float& y0 = accumulators[i / 2 * 4 + i % 2];
        float& y1 = accumulators[i / 2 * 4 + 2 + i % 2];
        // An out-of-bounds load is redirected rather than skipped, so that no branch separates the
        // loads.
        float2 addend =
            ADDS ? read2(inside(i) ? residual : args.residual, both) : float2{-0.f, -0.f};
        y0 = fmaf(y0, factors.x / OPERAND_SCALE, bias.x) + addend.x;
        y1 = fmaf(y1, factors.y / OPERAND_SCALE, bias.y) + addend.y;
      }
      if (WITH_MOMENTS && base == 0) {
        low.pivot = __shfl_sync(ALL_LANES, accumulators[0], 0, 4);
        high.pivot = __shfl_sync(ALL_LANES, accumulators[2], 0, 4);
      }
      UNROLL for (int i = base; i < base + BATCH; output += steps[i++ % 2]) {
        float2 y = {accumulators[i / 2 * 4 + i % 2], accumulators[i / 2 * 4 + 2 + i % 2]};
        if (!inside(i)) continue;
        write2(output, y, both);
        if (WITH_MOMENTS) {
          low.add(y.x);
          high.add(y.y);
        }
      }
    }
    if (!WITH_MOMENTS) return;
    UNROLL for (int i = 0; i < 2; i++) {
      MomentSums& mine = i ? high : low;
      mine.sum = warp_reduce<4>(mine.sum, Sum());
      mine.squares = warp_reduce<4>(mine.squares, Sum());
      if (column == 0 && channel + i < to.channels) {
        args.moments[(u64(image) * to.channels + channel + i) * scheduler.tiles + tile] =
            mine.of(rows * columns);
      }
    }
  }
};

// One thread's part in loading a patch (one phase of 64 channels) with COPIERS threads. A thread
// stays in one plane, so it needs only 8 channels' norms, and it activates the data that it copied.
template <int COPIERS>
struct Patch {
  static constexpr int PIXEL_STEP = COPIERS / 8;
  static constexpr int ROUNDS = divide_up(PATCH_PIXELS, PIXEL_STEP);
  uint4* mine;
  u64 inside = 0;   // Bit i is set if round i's pixel is inside the image. Padding stays zero.
  Affine norms[2];  // Of channels 2 * lane and the next.

  Patch() = default;

  INLINE Patch(const WorkTile& work, u8* start, int first_channel, int phase) {
    const ImageShape& from = work.args.from;
    u32 plane = threadIdx.x % 8;
    u32 first_pixel = threadIdx.x % COPIERS / 8;
    u32 channel = first_channel + 8 * plane;
    int top = work.top * STRIDE + phase / PHASES - padding(work.parity / 2);
    int left = work.left * STRIDE + phase % PHASES - padding(work.parity % 2);
    const u16* pixels = work.args.input + from.at(work.image, 0, 0) + channel;
    mine = reinterpret_cast<uint4*>(start + plane * PLANE_BYTES) + first_pixel;
    UNROLL for (int i = 0; i < 2; i++) {
      norms[i] = NORMED
                     ? work.args.norm.of(from, work.image,
                                         min(first_channel + 2 * lane_id() + i, from.channels - 1))
                     : Affine{0, 1, 0};
    }

    // Further unrolling would keep every round's coordinates live, and spill registers.
    UNROLL_BY(4) for (u32 round = 0; round < ROUNDS; round++) {
      u32 pixel = first_pixel + round * PIXEL_STEP;
      u32 row = pixel * divide_up(1 << 16, PATCH_WIDTH) >> 16;
      int y = top + row * STRIDE;
      int x = left + (pixel - row * PATCH_WIDTH) * STRIDE;
      bool wanted = resolve(y, from.height) & resolve(x, from.width) & channel < from.channels &
                    pixel < PATCH_PIXELS;
      if (pixel < PATCH_PIXELS) {
        copy16_or_zero(mine + round * PIXEL_STEP,
                       pixels + u64(u32(y * from.width + x)) * u32(from.channels), wanted);
      }
      inside |= u64(wanted) << round;
    }
    commit_copies();
  }

  // Applies the norm and SiLU in place, once the copies have arrived. It uses silu(x) = h + h *
  // tanh(h), where h = x / 2.
  INLINE void activate() const {
    if (!NORMED && !SILU) return;
    constexpr float HALVING = SILU ? 0.5f : 1;
    constexpr int BATCH = 4;
    float factors[8], biases[8];
    UNROLL for (int i = 0; i < 8; i++) {
      const Affine& norm = norms[i % 2];
      int owner = threadIdx.x % 8 * 4 + i / 2;
      factors[i] = __shfl_sync(ALL_LANES, norm.factor * (HALVING / HALF_SCALE), owner);
      biases[i] = __shfl_sync(ALL_LANES, (norm.bias - norm.mean * norm.factor) * HALVING, owner);
    }
    auto activated = [&](u32 pair, int first) {
      float y[2];
      UNROLL for (int i = 0; i < 2; i++) {
        float x = fmaf(unpack(pair, i), factors[first + i], biases[first + i]);
        float tanh = 0;
        if (SILU) asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
        y[i] = (SILU ? fmaf(x, tanh, x) : x) * OPERAND_SCALE;
      }
      return pack(y[0], y[1]);
    };
    UNROLL_BY(1) for (int base = 0; base < ROUNDS; base += BATCH) {
      u32 wanted = inside >> base;
      uint4 eights[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        eights[i] = wanted >> i & 1 ? mine[(base + i) * PIXEL_STEP] : uint4{};
      }
      UNROLL for (uint4& e : eights) {
        e = {activated(e.x, 0), activated(e.y, 2), activated(e.z, 4), activated(e.w, 6)};
        // Stops the compiler from sinking the arithmetic into the branches below, where it could
        // not be interleaved.
        asm volatile("" : "+r"(e.x), "+r"(e.y), "+r"(e.z), "+r"(e.w));
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (wanted >> i & 1) mine[(base + i) * PIXEL_STEP] = eights[i];
      }
    }
  }
};

// Loads operand A for one step of 16 channels. A filter is already in fragment order.
INLINE void load_weights(u32 (&a)[4], const Strip& strip, int step) {
  uint4 words = __ldg(reinterpret_cast<const uint4*>(strip.chunks) + step * 32 + lane_id());
  a[0] = words.x;
  a[1] = words.y;
  a[2] = words.z;
  a[3] = words.w;
}
