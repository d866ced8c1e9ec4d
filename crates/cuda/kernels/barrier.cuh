// Hopper's `mbarrier`s, and the bulk (TMA) copies that signal them.
#pragma once
#include "common.cuh"

// An L2 policy for data that is read once. Without it, each layer's weights evict everything else,
// and every kernel starts by missing on its own code, arguments and norm weights. Only bulk copies
// may carry the hint: on `cp.async`, ptxas 13 turns it into an illegal instruction.
INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Makes this thread's writes to shared memory visible to later bulk copies and `wgmma`s.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of a converged warp.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// Waits for the other block of a cluster of two, whose barriers are then ready for use.
INLINE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

struct Barrier {
  u32 address;

  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals));
  }
  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }
  // Arrives at the same barrier of this block of the cluster.
  INLINE void arrive_in(u32 block) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
        :
        : "r"(address), "r"(block)
        : "memory");
  }
  INLINE void await(u32 phase) const {
    asm volatile(
        "{ .reg .pred ready; again: mbarrier.try_wait.parity.shared::cta.b64 ready, [%0], %1; "
        "@!ready bra again; }"
        :
        : "r"(address), "r"(phase & 1)
        : "memory");
  }

  // Arrives, and keeps the phase open until `bytes` more have been copied.
  INLINE void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address), "r"(bytes)
                 : "memory");
  }

  // Starts a bulk copy to shared memory. ONCE marks bytes that nothing else reads.
  template <bool ONCE = false>
  INLINE void copy(u32 to, const void* from, u32 bytes) const {
    if (ONCE) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
          "[%1], %2, [%3], %4;"
          :
          : "r"(to), "l"(from), "r"(bytes), "r"(address), "l"(evict_first())
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];"
          :
          : "r"(to), "l"(from), "r"(bytes), "r"(address)
          : "memory");
    }
  }

  // Stores a float at the same address in one of the cluster's blocks, whose barrier counts it.
  INLINE void send(u32 block, const float* to, float value) const {
    asm volatile(
        "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %1; "
        "mapa.shared::cluster.u32 barrier, %2, %1; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [barrier]; }"
        :
        : "r"(shared_address(to)), "r"(block), "r"(address), "f"(value)
        : "memory");
  }

  // The same to both blocks of a cluster, each of whose barriers counts the bytes.
  INLINE void multicast(u32 to, const void* from, u32 bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], %2, [%3], %4;"
        :
        : "r"(to), "l"(from), "r"(bytes), "r"(address), "h"(u16(3))
        : "memory");
  }
};

// A producer-consumer pipeline of COUNT stages in shared memory, each with a "full" and an "empty"
// barrier. Methods take a running index, from which they derive the stage and the phase.
template <int COUNT, int BYTES, int BARRIERS>
struct Ring {
  u32 start = shared_address(shared_memory);

  INLINE u32 address(u32 index) const { return start + index % COUNT * BYTES; }
  INLINE Barrier full(u32 index) const { return {start + BARRIERS + index % COUNT * 16}; }
  INLINE Barrier empty(u32 index) const { return {full(index).address + 8}; }
  INLINE void await_full(u32 index) const { full(index).await(index / COUNT); }
  INLINE void await_empty(u32 index) const { empty(index).await(index / COUNT); }

  INLINE void init(int producers, int consumers) const {
    for (int i = 0; i < COUNT; i++) {
      full(i).init(producers);
      empty(i).init(consumers);
    }
    fence_async_proxy();
  }
};
