// Hopper's barriers, and the bulk copies that complete them.
#pragma once
#include "common.cuh"

// What is read once should leave L2 first. Otherwise each layer's weights push out everything else,
// and every kernel starts by waiting for its own code, arguments and gains. Only bulk copies may
// carry the hint: on `cp.async`, ptxas 13 turns it into an illegal instruction.
INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Orders this thread's writes to shared memory before bulk copies and warpgroup products.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of a converged warp.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

struct Barrier {
  u32 address;

  INLINE void init(int arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  INLINE void await(u32 phase) const {
    asm volatile("{ .reg .pred ready; again: mbarrier.try_wait.parity.shared::cta.b64 ready, [%0], %1; @!ready bra again; }"
                 ::"r"(address), "r"(phase & 1) : "memory");
  }

  // Arrives, and holds the barrier until `bytes` more have been copied.
  INLINE void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // ONCE says that nothing else reads these bytes.
  template <bool ONCE = false> INLINE void copy(u32 to, const void* from, u32 bytes) const {
    if (ONCE) asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                           ::"r"(to), "l"(from), "r"(bytes), "r"(address), "l"(evict_first()) : "memory");
    else asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                      ::"r"(to), "l"(from), "r"(bytes), "r"(address) : "memory");
  }
};

// COUNT stages in shared memory, each with a barrier that says it is full and one that says it is
// empty. Methods take an index that only grows.
template <int COUNT, int BYTES, int BARRIERS> struct Ring {
  u32 start = shared_address(shared_memory);

  INLINE u32 address(u32 index) const { return start + index % COUNT * BYTES; }
  INLINE Barrier full(u32 index) const { return {start + BARRIERS + index % COUNT * 16}; }
  INLINE Barrier empty(u32 index) const { return {full(index).address + 8}; }
  INLINE void await_full(u32 index) const { full(index).await(index / COUNT); }
  INLINE void await_empty(u32 index) const { empty(index).await(index / COUNT); }

  INLINE void init(int fillers, int readers) const {
    for (int i = 0; i < COUNT; i++) full(i).init(fillers), empty(i).init(readers);
    publish_shared();
  }
};
