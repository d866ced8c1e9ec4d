// The matmul for Hopper. Two warpgroups take turns on the tensor cores, each decoding its next
// tile while the other multiplies. One thread feeds them operand B by bulk copies.
#include "matmul.cuh"

struct Barrier {
  u32 address;

  INLINE void init(int arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  INLINE void await(u32 phase) const {
    asm volatile("{ .reg .pred ready; again: mbarrier.try_wait.parity.shared::cta.b64 ready, [%0], %1; @!ready bra again; }"
                 ::"r"(address), "r"(phase & 1) : "memory");
  }
};

// The ring of B's tiles.
struct Stages {
  u32 start = shared_address(shared_memory);

  INLINE u32 address(u32 tile) const { return start + tile % STAGES * STAGE_BYTES; }
  INLINE Barrier full(u32 tile) const { return {start + BARRIERS_AT + tile % STAGES * 16}; }
  INLINE Barrier empty(u32 tile) const { return {full(tile).address + 8}; }

  INLINE void request(u32 tile, const u8* from) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
                 ::"r"(address(tile)), "l"(from), "r"(full(tile).address), "r"(STAGE_BYTES) : "memory");
  }
};

INLINE void wgmma(float (&d)[TOKENS / 2], const u32 (&a)[4], u32 address) {
  // B's descriptor: its start, 1024 bytes from one group of 8 tokens to the next, 128-byte swizzle.
  u64 b = (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
  asm volatile(WGMMA : WGMMA_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

template <class Format> INLINE void multiply(Matmul<Format>& matmul) {
  Stages stages;
  int tiles = matmul.tiles();
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; i++) stages.full(i).init(1), stages.empty(i).init(WARPS);
    asm volatile("fence.proxy.async;" ::: "memory");
    for (int i = 0; i < min(STAGES, tiles); i++) stages.request(i, matmul.operand_tile(i));
  }
  __syncthreads();

  for (int chunk = 0; chunk < matmul.chunks; chunk++) {
    await_copies<DEPTH - 2>();
    __syncwarp();
    UNROLL for (int i = 0; i < Format::TILES; i++) {
      int tile = chunk * Format::TILES + i;
      u32 a[STRIPS][4][4];
      UNROLL for (int s = 0; s < STRIPS; s++) {
        Format weights = matmul.slot(chunk, s).tile(i);
        UNROLL for (int step = 0; step < 4; step++) {
          u32(&fragment)[4] = a[s][step];
          weights.fragment(step, fragment);
          // Keeps the decoding ahead of the fence; otherwise the compiler serialises the products.
          asm volatile("" : "+r"(fragment[0]), "+r"(fragment[1]), "+r"(fragment[2]), "+r"(fragment[3]));
        }
      }
      stages.full(tile).await(u32(tile) / STAGES);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      UNROLL for (int j = 0; j < 4 * STRIPS; j++)
        wgmma(matmul.sums[j % STRIPS], a[j % STRIPS][j / STRIPS], stages.address(tile) + j / STRIPS * 32);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");

      if (i == 0) matmul.request(chunk + DEPTH - 1), commit_copies();
      // Two tiles back, so that the other warpgroup has surely left it.
      int freed = tile - 2;
      if (threadIdx.x == 0 && freed >= 0 && freed + STAGES < tiles) {
        stages.empty(freed).await(u32(freed) / STAGES);
        stages.request(freed + STAGES, matmul.operand_tile(freed + STAGES));
      }
      __syncwarp();
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      if (lane_id() == 0) stages.empty(tile).arrive();
    }
  }
  UNROLL for (int j = 0; j < STRIPS * TOKENS / 2; j++) asm volatile("" : "+f"(matmul.sums[j % STRIPS][j / STRIPS]));
}
