// Hopper's warpgroup products.
#pragma once
#include "barrier.cuh"

// Keeps the compiler from moving work on these registers across a fence or a wait, which would
// make it serialise the products.
template <int N> INLINE void pin(u32 (&words)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(words[i]));
}
template <int N> INLINE void pin(float (&sums)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i]));
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Where operand B lies: in blocks of 8 rows by 16 bytes, `along` bytes apart in depth and `across`
// bytes apart in rows, or else in rows of 128 swizzled bytes.
INLINE u64 descriptor(u32 address, u32 along, u32 across, bool swizzled) {
  return (address & 0x3ffff) >> 4 | u64(along >> 4) << 16 | u64(across >> 4) << 32 | u64(swizzled) << 62;
}

// d += a b, for 64x16 times 16xN, or without ADD d = a b. The host spells the instruction out for its N.
template <bool ADD = true, int SUMS> INLINE void wgmma(float (&d)[SUMS], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA : WGMMA_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}

#ifdef WGMMA_TRANSPOSED
// The same where B has a swizzled line for each step of depth. In its descriptor, `along` is from 64
// rows to the next, and `across` from 8 lines to the next.
template <int SUMS> INLINE void wgmma_transposed(float (&d)[SUMS], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA_TRANSPOSED : WGMMA_TRANSPOSED_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(1));
}
#endif
