// Shared by every kernel. NVRTC has no headers, so f16 and the tensor cores are inline PTX.
//
// Upper-case names that no file here defines, such as WARPS, are `#define`d by src/ops/.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll(count))
#define GRID_CONSTANT const __grid_constant__
#define CLUSTER  // A kernel whose blocks form clusters defines this anew.
#define LIMITS(threads, blocks) __launch_bounds__(threads, blocks)
#define KERNEL(threads, blocks) \
  extern "C" __global__ CLUSTER LIMITS(threads, blocks) void run(GRID_CONSTANT Args args)

constexpr u32 ALL_LANES = 0xffffffff;
#define INFINITE __int_as_float(0x7f800000)

extern __shared__ __align__(1024) u8 shared_memory[];

INLINE int lane_id() { return threadIdx.x & 31; }
// The shuffle tells the compiler that the result is warp-uniform. All lanes must call it.
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
constexpr INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

// N consecutive floats, loaded or stored with one vector instruction.
template <int N>
struct __align__(4 * N) Vec {
  float at[N];

  static INLINE Vec& in(const float* memory) {
    return *reinterpret_cast<Vec*>(const_cast<float*>(memory));
  }
  INLINE void operator+=(Vec other) {
    UNROLL for (int i = 0; i < N; i++) { at[i] += other.at[i]; }
  }
};

// Predicated stores to global memory. Left to itself, the compiler branches around each one, or
// splits a pair in two.
INLINE void store_if(bool wanted, void* to, u32 word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }"
               :
               : "r"(u32(wanted)), "l"(to), "r"(word));
}
INLINE void store_if(bool wanted, void* to, float2 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
               :
               : "r"(u32(wanted)), "l"(to), "f"(pair.x), "f"(pair.y));
}

// ---- Programmatic dependent launch ----
//
// Where OVERLAP is set, a kernel starts while the previous one is still running. These rules keep
// that safe:
// - Before `await_inputs`, a kernel writes no global memory, and reads nothing that the previous
//   kernel writes.
// - It calls `release_next` only after `await_inputs`, so at most two kernels run at once.
// - Nothing that an earlier kernel writes is `__restrict__`, or loads could move above the wait.

// The start of every kernel's arguments.
struct LaunchHeader {
  // Points to the step's true row count, since the grid is sized for a bucket.
  const int* row_count;
  // When profiling: the bitwise NOT of the earliest start time, then the latest end time.
  u64* stamps;
  u64 fixed_rows;  // The row count if `row_count` is null, and otherwise 0.

  // As a sum, it does not wait for the load until the count is used.
  INLINE int rows() const { return int(fixed_rows) + (row_count ? *row_count : 0); }
};

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

// Records the kernel's end time for profiles when it goes out of scope.
struct ProfileScope {
  u64* stamps;
  INLINE ~ProfileScope() {
    if (stamps && threadIdx.x == 0) atomicMax(stamps + 1, nanoseconds());
  }
};

// Waits until the previous kernel has ended and its writes are visible.
INLINE void await_previous() {
#if OVERLAP
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, which is where a profile has the kernel start.
[[nodiscard]] INLINE ProfileScope await_inputs(const LaunchHeader& launch) {
  await_previous();
  if (launch.stamps && threadIdx.x == 0) atomicMax(launch.stamps, ~nanoseconds());
  return {launch.stamps};
}

// Lets the next kernel start.
INLINE void release_next() {
#if OVERLAP
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Reductions, in a fixed order ----

struct Sum {
  template <class T>
  INLINE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  template <class T>
  INLINE T operator()(T a, T b) const {
    return max(a, b);
  }
};

template <class T>
INLINE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(ALL_LANES, value, distance);
}
INLINE float2 shuffle_xor(float2 value, int distance) {
  return {shuffle_xor(value.x, distance), shuffle_xor(value.y, distance)};
}

// Reduces over each aligned group of LANES lanes. Every lane gets the result.
template <int LANES = 32, class T, class Combine>
INLINE T warp_reduce(T value, Combine combine) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

template <class T, class Combine>
INLINE T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[WARPS];
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<WARPS>(of_warp[lane_id() % WARPS], combine);
}

// Returns the exclusive prefix sum of `value` over the block's threads, and the total.
INLINE uint2 block_prefix_sum(u32 value) {
  __shared__ u32 of_warp[WARPS];
  u32 inclusive = value;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, inclusive, distance);
    if (lane_id() >= distance) inclusive += earlier;
  }
  __syncthreads();
  if (lane_id() == 31) of_warp[threadIdx.x / 32] = inclusive;
  __syncthreads();
  u32 mine = lane_id() < WARPS ? of_warp[lane_id()] : 0;
  return {inclusive - value + __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? mine : 0),
          __reduce_add_sync(ALL_LANES, mine)};
}

// Maps a float to an integer with the same order. `from_sortable` is the inverse.
INLINE u32 sortable(float x) {
  u32 bits = __float_as_uint(x + 0.f);
  return bits ^ (int(bits) >> 31 | 0x80000000);
}

INLINE float from_sortable(u32 bits) {
  return __uint_as_float(bits ^ (~int(bits) >> 31 | 0x80000000));
}

// Mirrors `Linear::MAX_PROJECTIONS`.
constexpr int MAX_PROJECTIONS = 4;

// What a GEMM does with its projections: store each, activation(gate) * up, residual + scale * y,
// activation(y), or softcap(y).
enum Epilogue { SEPARATE, GATE, ADD, ACTIVATE, SOFTCAP };

constexpr float LOG2_E = 1.442695041f;

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float sigmoid(float x) {
  float y = 1 + fast_exp2(-LOG2_E * x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}
INLINE float silu(float x) { return x * sigmoid(x); }

// activation(gate) * up, as `Activation` defines it. Most are written as `gate * sigmoid(logit)`.
INLINE float gated(float gate, float up) {
#if defined(GELU)
  constexpr float2 TERMS = GELU;
  float logit = gate * (TERMS.x + TERMS.y * gate * gate);
#elif defined(ERF_GELU)
  constexpr float TERMS[] = ERF_GELU;  // Of a polynomial in the gate's square, highest power first.
  float square = fminf(gate * gate, ERF_GELU_RANGE);
  float logit = 0;
  UNROLL for (float term : TERMS) { logit = fmaf(logit, square, term); }
  logit *= gate;
#elif defined(SWIGLU_LIMIT)
  // Unlike `fminf`, these comparisons keep a NaN.
  gate = gate > SWIGLU_LIMIT ? SWIGLU_LIMIT : gate;
  up = (fabsf(up) > SWIGLU_LIMIT ? copysignf(SWIGLU_LIMIT, up) : up) + 1;
  float logit = SWIGLU_ALPHA * gate;
#else
  float logit = gate;
#endif
#if defined(RELU_SQUARED)
  return (logit < 0 ? 0 : gate * gate) * up;
#elif defined(SIGMOID)
  return sigmoid(logit) * up;
#else
  return gate * sigmoid(logit) * up;
#endif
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

// Copies one f16 to both halves of a word. It is free: it compiles to an operand swizzle.
INLINE u32 broadcast(u32 pair, int half) {
  u32 both;
  if (half) {
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(both) : "r"(pair));
  } else {
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(both) : "r"(pair));
  }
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

// Copies 16 bytes at offset AT of both pointers. As an immediate, the offset needs no arithmetic.
template <int AT = 0>
INLINE void copy16(void* to, const void* from, bool wanted = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0 + %2], [%1 + %2], "
      "16; }"
      :
      : "r"(shared_address(to)), "l"(from), "n"(AT), "r"(u32(wanted))
      : "memory");
}

// COPIERS threads copy LENGTH bytes, 16 at a time, with no branch.
template <int LENGTH, int COPIERS, int AT = 0>
INLINE void copy_bytes(u8* to, const u8* from, bool wanted = true) {
  if constexpr (AT < LENGTH) {
    u32 mine = threadIdx.x % COPIERS * 16;
    copy16<AT>(to + mine, from + mine, wanted & (AT + mine < LENGTH));
    copy_bytes<LENGTH, COPIERS, AT + 16 * COPIERS>(to, from, wanted);
  }
}

// Unless `wanted`, reads nothing and writes zeros.
INLINE void copy16_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

INLINE void copy4_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(wanted ? 4 : 0)
               : "memory");
}

// Starts bringing the line at this address into L2.
INLINE void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's latest commit groups are in flight.
template <int PENDING>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores ----

// c += a b, for 16x16 times 16x8.
INLINE void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for 16x8 times 8x8 in TF32, which has the precision of f16 and the range of f32.
INLINE void mma_tf32(float* c, float4 a, float b0, float b1) {
  // The tensor cores ignore the lowest 13 bits, so this rounds to nearest. It also keeps a quiet
  // NaN.
  auto rounded = [](float x) { return x == x ? __float_as_uint(x) + 0x1000 : 0x7fc00000; };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(rounded(a.x)), "r"(rounded(a.y)), "r"(rounded(a.z)), "r"(rounded(a.w)),
        "r"(rounded(b0)), "r"(rounded(b1)));
}

// `ldmatrix` of four 8x8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row)));
}

// The same for two matrices, whose rows the first 16 lanes give.
INLINE void load_matrices(u32 (&m)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(m[0]), "=r"(m[1])
               : "r"(shared_address(row)));
}

INLINE void load_matrices_transposed(u32 (&m)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(m[0]), "=r"(m[1])
               : "r"(shared_address(row)));
}

INLINE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row)));
}
