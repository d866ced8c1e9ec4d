// Shared by the kernels of multi-head latent attention (MLA), which `Latent` in the graph crate
// defines.
//
// All heads read the same KV cache, so a tile's queries are the heads of its first row, then those
// of its second, and so on. With SPLITS above 1, a decode's context is split over several blocks.
#pragma once
#include "flash_attention.cuh"

#ifndef MIN_SPLIT_PAGES
#define MIN_SPLIT_PAGES 1
#endif
// How a tile's pages are divided among blocks.
struct KvSplits {
  int pages, count;

  INLINE KvSplits(const QueryTile& tile) {
    int all = divide_up(tile.position + tile.rows, PAGE_TOKENS);
    pages = max(divide_up(all, SPLITS), MIN_SPLIT_PAGES);
    count = divide_up(all, pages);
  }
};

// One query's online softmax state over one split.
struct __align__(16) Partial {
  float accumulator[RESULT_DIM], row_max, denominator;
};

INLINE Partial* partials_of(const Args& args, int tile, int query) {
  return reinterpret_cast<Partial*>(args.partials) + (tile * ROWS * QUERY_HEADS + query) * SPLITS;
}
