// What the warps of a matvec's block share: their barriers, and the sums that they leave for the
// epilogue.
//
// Shared memory holds the warps' rings of weight chunks, and then what is at the offsets `*_AT`.
//
// With PAIRED, two blocks form a cluster and split K, so each reads only half of the input. They
// have the same strips, and each takes COLUMNS columns. Each then finishes every second token.
#pragma once
#include "gemm.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int SPLITS = 1 + PAIRED;
INLINE u32 my_split() { return blockIdx.x % SPLITS; }

#if PAIRED
#undef CLUSTER
#define CLUSTER __cluster_dims__(2, 1, 1)
#endif

// src/ops/residency.rs explains REGISTERS, which is 0 for no limit, and CLAIMS_REGISTERS.
#if REGISTERS
#undef LIMITS
#define LIMITS(threads, blocks) __maxnreg__(REGISTERS)
#endif

// A kernel that sets its register count gets that many, however few it needs.
INLINE void claim_registers() {
  if constexpr (CLAIMS_REGISTERS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
  }
}

template <class T>
INLINE T* in_shared(int at) {
  return reinterpret_cast<T*>(shared_memory + at);
}

// Each warp's sum of squares of the input, for the RMS norm.
INLINE float* partial_squares() { return in_shared<float>(PARTIALS_AT); }
// One warp's part of the products of a strip, for every token.
INLINE float* partial_products(int index) {
  return partial_squares() + WARPS + index * STRIP_ROWS * TOKENS;
}

// The block's two barriers: after the input is converted, and after the partial sums and any LoRA
// deltas are written.
enum Milestone { CONVERTED = 1, MULTIPLIED };
constexpr int ALL_THREADS = THREADS + 32 * ADAPTER_WARPS;
INLINE void await_block(Milestone milestone) {
  asm volatile("bar.sync %0, %1;" : : "r"(int(milestone)), "n"(ALL_THREADS) : "memory");
}
INLINE void skip(Milestone milestone) {
  asm volatile("bar.arrive %0, %1;" : : "r"(int(milestone)), "n"(ALL_THREADS));
}

// In a pair, this takes the place of MULTIPLIED. It counts the bytes that `deliver` brings.
INLINE Barrier deliveries() { return {shared_address(shared_memory) + DELIVERIES_AT}; }

// A token's sums lie in SPLITS consecutive slots, from this one. In a pair, they take the places of
// it and of its neighbour, which the other block finishes.
INLINE u32 first_slot(u32 token) { return token / SPLITS * SPLITS; }

// Stores a token's sum for the block that finishes it. `slots` has one for every token, STRIDE
// floats apart.
template <int STRIDE>
INLINE void deliver(float* slots, u32 token, float sum) {
  float* to = slots + (first_slot(token) + my_split()) * STRIDE;
  if constexpr (PAIRED) {
    deliveries().send(token % SPLITS, to, sum);
  } else {
    *to = sum;
  }
}
