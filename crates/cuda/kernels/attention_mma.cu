// Prefill flash attention, softmax(Q Kᵀ) V, on `mma` (Ampere and later).
//
// A block takes BLOCK_QUERIES queries, and each warp an equal part of those. The loads of V overlap
// with Q Kᵀ, and the loads of the next K overlap with P V.
#include "attention_prefill.cuh"

KERNEL(32 * WARPS, 1) {
  if (!Prefill::wanted(args)) return;
  Prefill block(args);
  Queries<BLOCK_QUERIES / WARPS> queries(block, warp_id());
  u8* heads = shared_memory + queries.first * QUERY_BYTES;
  u8* keys = shared_memory + BLOCK_QUERIES * QUERY_BYTES;
  u8* values = keys + KEYS * KEY_BYTES;
  u32 pages[Prefill::PAGES];
  // Positions are clamped to the visible range, so that every page table entry read is valid.
  auto find_pages = [&](int first) {
    UNROLL for (int i = 0; i < Prefill::PAGES; i++) {
      pages[i] = args.table(
          block.query_tile)[min(max(first + i * PAGE_TOKENS, block.low), block.high - 1) /
                            PAGE_TOKENS];
    }
  };
  auto request_keys = [&](int first) {
    UNROLL for (int i = 0; i < Prefill::PAGES; i++) {
      request_heads<PAGE_TOKENS, 32 * WARPS>(keys + i * PAGE_TOKENS * KEY_BYTES, args.cached_keys,
                                             pages[i], block.kv_head(), first + i * PAGE_TOKENS,
                                             block.low, block.high);
    }
    commit_copies();
  };
  auto request_values = [&](int first) {
    UNROLL for (int i = 0; i < Prefill::PAGES; i++) {
      request_heads<PAGE_TOKENS, 32 * WARPS, VALUE_DIM>(
          values + i * PAGE_TOKENS * VALUE_BYTES, args.cached_values, pages[i], block.kv_head(),
          first + i * PAGE_TOKENS, block.low, block.high, block.value_part * VALUE_DIM);
    }
    commit_copies();
  };
  find_pages(block.first_key());
  auto rotate = NormRope::of_queries(args, args.scale * LOG2_E);

  ProfileScope profile = await_inputs(args.launch);
  release_next();
  request_keys(block.first_key());
  queries.load(rotate, [&](int index, const Head& query) {
    query.store_shared<u16>(heads + index * QUERY_BYTES);
  });
  __syncwarp();
  auto query_shifts = shifts_of<BLOCK_QUERIES / WARPS, QUERY_BYTES, u16>(heads);
  for (int first = block.first_key(); first < block.high; first += KEYS) {
    bool needed = queries.first < block.count && (BY_ROW || first <= queries.latest) &&
                  first + KEYS > args.first_visible(queries.earliest);
    await_copies<0>();
    __syncthreads();
    request_values(first);
    find_pages(first + KEYS);
    if (needed) {
      queries.flash.score(heads, keys);
      queries.flash.unshift(query_shifts, shifts_of<KEYS, KEY_BYTES>(keys));
    }
    await_copies<0>();
    __syncthreads();
    if (first + KEYS < block.high) request_keys(first + KEYS);
    if (!needed) continue;
    queries.cap_and_mask(first);
    queries.flash.online_softmax(shifts_of<KEYS, VALUE_BYTES>(values));
    queries.flash.accumulate(values);
  }
  queries.store();
}
