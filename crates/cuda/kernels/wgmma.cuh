// Wrappers of `wgmma`, Hopper's asynchronous warpgroup matrix multiply.
#pragma once
#include "barrier.cuh"

// Stops the compiler from moving work on these registers across a fence or a wait, which would make
// it serialise the `wgmma`s.
template <int N>
INLINE void fence_registers(u32 (&words)[N]) {
  UNROLL for (int i = 0; i < N; i++) { asm volatile("" : "+r"(words[i])); }
}
template <int N>
INLINE void fence_registers(float (&sums)[N]) {
  UNROLL for (int i = 0; i < N; i++) { asm volatile("" : "+f"(sums[i])); }
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The shared-memory descriptor of operand B. Unswizzled, B consists of core matrices of 8 rows by
// 16 bytes, `along` bytes apart in K and `across` bytes apart in N. Swizzled, it has 128-byte rows.
INLINE u64 descriptor(u32 address, u32 along, u32 across, bool swizzled) {
  return (address & 0x3ffff) >> 4 | u64(along >> 4) << 16 | u64(across >> 4) << 32 |
         u64(swizzled) << 62;
}

#ifdef WGMMA
// d += a b for 64x16 times 16xN, or d = a b without ADD. `Kernel::wgmma` generates the
// instruction's text for N.
template <bool ADD = true, int SUMS>
INLINE void wgmma(float (&d)[SUMS], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA
               : WGMMA_SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}
#endif

#ifdef WGMMA_SHARED
// The same for an A in shared memory, which has a descriptor like B's.
template <bool ADD = true, int SUMS>
INLINE void wgmma(float (&d)[SUMS], u64 a, u64 b) {
  asm volatile(WGMMA_SHARED : WGMMA_SHARED_SUMS : "l"(a), "l"(b), "n"(int(ADD)));
}
#endif

#ifdef WGMMA_TRANSPOSED
// The same for a transposed B, which has one swizzled line per K index. In its descriptor, `along`
// is the stride of 64 columns of N, and `across` the stride of 8 lines.
template <int SUMS>
INLINE void wgmma_transposed(float (&d)[SUMS], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA_TRANSPOSED
               : WGMMA_TRANSPOSED_SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(1));
}
#endif
