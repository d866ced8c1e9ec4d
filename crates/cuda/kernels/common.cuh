// What every kernel uses. NVRTC has no headers, so f16 and the tensor cores are inline PTX.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(threads, blocks) \
  extern "C" __global__ __launch_bounds__(threads, blocks) void run(const __grid_constant__ Args args)

constexpr u32 ALL_LANES = 0xffffffff;
#define INFINITE __int_as_float(0x7f800000)

extern __shared__ __align__(1024) u8 shared_memory[];

INLINE int lane_id() { return threadIdx.x & 31; }
// The shuffle tells the compiler that the whole warp agrees.
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
constexpr INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

// Neighbouring elements that are read or written at once.
template <int N> struct __align__(4 * N) Run {
  float at[N];

  static INLINE Run& in(const float* memory) { return *reinterpret_cast<Run*>(const_cast<float*>(memory)); }
  INLINE void operator+=(Run other) {
    UNROLL for (int i = 0; i < N; i++) at[i] += other.at[i];
  }
};

// ---- Launches that overlap ----
//
// Where OVERLAP is set, a kernel starts while the one before it is still running. Until it has
// called `await_inputs` it may write no global memory, and read only what is older than that
// kernel. It calls `release_next` after that, so no more than two kernels ever run at once.
// Nothing that an earlier kernel writes may be `__restrict__`: loads would move above the wait.

// The start of every kernel's arguments.
struct Launch {
  const int* counted;  // Where the step's true row count is: the grid is sized for a bucket.
  u64* stamps;         // When profiling: the earliest start, complemented, and the latest end.
  u64 fixed_rows;      // The count if `counted` is null.

  INLINE int rows() const { return counted ? *counted : fixed_rows; }
};

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

// Lives from the moment a kernel's inputs are ready until it returns.
struct Running {
  u64* stamps;
  INLINE ~Running() {
    if (stamps && threadIdx.x == 0) atomicMax(stamps + 1, nanoseconds());
  }
};

[[nodiscard]] INLINE Running await_inputs(const Launch& launch) {
#if OVERLAP
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (launch.stamps && threadIdx.x == 0) atomicMax(launch.stamps, ~nanoseconds());
  return {launch.stamps};
}

INLINE void release_next() {
#if OVERLAP
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Reductions, in a fixed order ----

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> INLINE T operator()(T a, T b) const { return max(a, b); }
};

// Over each aligned group of LANES lanes.
template <int LANES = 32, class T, class Combine> INLINE T across_lanes(T value, Combine combine) {
  UNROLL for (int reach = LANES / 2; reach > 0; reach /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, reach));
  return value;
}

template <class T, class Combine> INLINE T across_block(T value, Combine combine) {
  __shared__ T of_warp[WARPS];
  value = across_lanes(value, combine);
  __syncthreads();
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<WARPS>(of_warp[lane_id() % WARPS], combine);
}

// The sum of `value` over the threads before this one, and over all of them.
INLINE uint2 running_total(u32 value) {
  __shared__ u32 of_warp[WARPS];
  u32 through = value;
  UNROLL for (int reach = 1; reach < 32; reach *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, through, reach);
    if (lane_id() >= reach) through += earlier;
  }
  __syncthreads();
  if (lane_id() == 31) of_warp[threadIdx.x / 32] = through;
  __syncthreads();
  u32 mine = lane_id() < WARPS ? of_warp[lane_id()] : 0;
  return {through - value + __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? mine : 0), __reduce_add_sync(ALL_LANES, mine)};
}

// Bits that sort as the float does.
INLINE u32 sortable(float x) {
  u32 bits = __float_as_uint(x + 0.f);
  return bits ^ (int(bits) >> 31 | 0x80000000);
}

INLINE float unsorted(u32 bits) { return __uint_as_float(bits ^ (~int(bits) >> 31 | 0x80000000)); }

// What becomes of a linear op's projections.
enum Epilogue { SEPARATE, GATE, ADD, SOFTCAP };

INLINE float gated(float gate, float up) {
#ifdef GELU
  constexpr float2 TERMS = GELU;
  float logit = gate * (TERMS.x + TERMS.y * gate * gate);
#else
  float logit = gate;
#endif
  return __fdividef(gate, 1 + __expf(-logit)) * up;
}

INLINE float softcapped(float x, float softcap) { return softcap * tanhf(x / softcap); }

// ---- Pairs of f16 in one word ----

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float unpack(u32 pair, int half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(pair >> 16 * half)));
  return x;
}

// One half in both places. This costs nothing: it becomes an operand's swizzle.
INLINE u32 broadcast(u32 pair, int half) {
  u32 both;
  if (half) asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(both) : "r"(pair));
  else asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(both) : "r"(pair));
  return both;
}

INLINE u32 multiply2(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

INLINE u32 fma2(u32 a, u32 b, u32 c) {
  u32 sum;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// ---- Asynchronous copies to shared memory ----

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies from and to AT bytes on; as an immediate, the offset costs no arithmetic.
template <int AT = 0> INLINE void copy16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0 + %2], [%1 + %2], 16;" ::"r"(shared_address(to)), "l"(from), "n"(AT) : "memory");
}

// Writes zeros, and reads nothing, unless `wanted`.
INLINE void copy16_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

INLINE void copy4_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 4 : 0) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than this thread's latest PENDING commits are in flight.
template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores ----

// c += a b, for 16x16 times 16x8.
INLINE void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8x8 matrices; lane i names row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)));
}

INLINE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)));
}
