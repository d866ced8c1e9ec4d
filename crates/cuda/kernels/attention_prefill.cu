// Flash attention for spans of up to SPAN_ROWS rows, whose keys are in the cache already.
// A block takes one query head of one span. Values arrive while keys are scored, and the next keys
// while values are gathered. The host lists the spans that see the most keys first.
#include "flash.cuh"

constexpr int THREADS = 32 * WARPS, WARP_ROWS = SPAN_ROWS / WARPS;

KERNEL(THREADS, 1) {
  int head = blockIdx.x % QUERY_HEADS, index = blockIdx.x / QUERY_HEADS, first_row = warp_id() * WARP_ROWS;
  if (index >= args.launch.rows()) return;
  Span span = args.spans[index];
  const u32* table = args.table(span);
  int low = args.first_visible(span.position), high = span.position + span.rows;
  u8 *queries = shared_memory + first_row * HEAD_BYTES, *keys = shared_memory + SPAN_ROWS * HEAD_BYTES;
  u8* values = keys + KEYS * HEAD_BYTES;

  u32 pages[KEYS / PAGE_TOKENS];
  auto find_pages = [&](int first) {
    UNROLL for (int i = 0; i < KEYS / PAGE_TOKENS; i++) pages[i] = table[min(max(first + i * PAGE_TOKENS, low), high - 1) / PAGE_TOKENS];
  };
  auto request = [&](u8* to, const u8* cache, int first) {
    UNROLL for (int i = 0; i < KEYS / PAGE_TOKENS; i++)
      request_heads<PAGE_TOKENS, THREADS>(to + i * PAGE_TOKENS * HEAD_BYTES, cache, pages[i], head / GROUP, first + i * PAGE_TOKENS, low, high);
    commit_copies();
  };
  find_pages(low / KEYS * KEYS);
  Rotation rotate(args, args.query_norm, args.scale * LOG2_E);

  Running running = await_inputs(args.launch);
  release_next();
  request(keys, args.cached_keys, low / KEYS * KEYS);
  auto head_at = [&](int row) { return (u64(span.row + min(first_row + row, span.rows - 1)) * QUERY_HEADS + head) * DIM; };
  for (int base = 0; base < WARP_ROWS; base += 16) {
    Head loaded[16];
    UNROLL for (int i = 0; i < 16; i++) loaded[i] = Head::load(args.queries + head_at(base + i));
    UNROLL for (int i = 0; i < 16; i++) rotate(loaded[i], span.position + first_row + base + i).store(shared_head(queries, base + i));
  }

  Flash<WARP_ROWS / 16, KEYS> flash;
  int earliest = span.position + first_row, latest = earliest + WARP_ROWS - 1;
  for (int first = low / KEYS * KEYS; first < high; first += KEYS) {
    bool needed = first_row < span.rows && first <= latest && first + KEYS > args.first_visible(earliest);
    await_copies<0>();
    __syncthreads();
    request(values, args.cached_values, first);
    find_pages(first + KEYS);
    if (needed) flash.score(queries, keys);
    await_copies<0>();
    __syncthreads();
    if (first + KEYS < high) request(keys, args.cached_keys, first + KEYS);
    if (!needed) continue;
    if (first + KEYS - 1 > earliest || first < args.first_visible(latest))
      flash.mask([&](int row, int key) { return first + key <= earliest + row && first + key >= args.first_visible(earliest + row); });
    flash.soften();
    flash.gather(values);
  }

  UNROLL for (int i = 0; i < WARP_ROWS / 8; i++) {
    int t = i / 2, half = i % 2, row = 8 * i + lane_id() / 4;
    float factor = 1 / flash.row_total(t, half);
    if (first_row + row >= span.rows) continue;
    float2* to = reinterpret_cast<float2*>(args.output + head_at(row)) + lane_id() % 4;
    UNROLL for (int n = 0; n < DIM / 8; n++) to[4 * n] = {flash.mix[t][n][2 * half] * factor, flash.mix[t][n][2 * half + 1] * factor};
  }
}
