// Prefill attention for every card from Ampere on. Values arrive while keys are scored, and the next
// keys while values are gathered.
#include "prefill.cuh"

KERNEL(32 * WARPS, 1) {
  if (!Prefill::wanted(args)) return;
  Prefill block(args);
  Queries<SPAN_ROWS / WARPS> queries(block, warp_id());
  u8 *heads = shared_memory + queries.first_row * HEAD_BYTES, *keys = shared_memory + SPAN_ROWS * HEAD_BYTES;
  u8* values = keys + KEYS * HEAD_BYTES;
  u32 pages[Prefill::PAGES];
  // A page that no row sees gives way to one that exists.
  auto find_pages = [&](int first) {
    UNROLL for (int i = 0; i < Prefill::PAGES; i++)
      pages[i] = args.table(block.span)[min(max(first + i * PAGE_TOKENS, block.low), block.high - 1) / PAGE_TOKENS];
  };
  auto request = [&](u8* to, const u8* cache, int first) {
    UNROLL for (int i = 0; i < Prefill::PAGES; i++)
      request_heads<PAGE_TOKENS, 32 * WARPS>(to + i * PAGE_TOKENS * HEAD_BYTES, cache, pages[i], block.head / GROUP, first + i * PAGE_TOKENS, block.low, block.high);
    commit_copies();
  };
  find_pages(block.first_key());
  Rotation rotate(args, args.query_norm, args.scale * LOG2_E);

  Running running = await_inputs(args.launch);
  release_next();
  request(keys, args.cached_keys, block.first_key());
  queries.load(heads, rotate);
  __syncwarp();
  auto query_shifts = shifts_of<SPAN_ROWS / WARPS>(heads);
  for (int first = block.first_key(); first < block.high; first += KEYS) {
    bool needed = queries.first_row < block.span.rows && first <= queries.latest && first + KEYS > args.first_visible(queries.earliest);
    await_copies<0>();
    __syncthreads();
    request(values, args.cached_values, first);
    find_pages(first + KEYS);
    if (needed) {
      queries.flash.score(heads, keys);
      queries.flash.unshift(query_shifts, shifts_of<KEYS>(keys));
    }
    await_copies<0>();
    __syncthreads();
    if (first + KEYS < block.high) request(keys, args.cached_keys, first + KEYS);
    if (!needed) continue;
    queries.weigh(first, shifts_of<KEYS>(values));
    queries.flash.gather(values);
  }
  queries.store();
}
