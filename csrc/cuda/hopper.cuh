// The instructions of sm_90a that the convolution uses. Addresses in shared memory are 32-bit.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "fused_conv.h"

#define DEVICE __device__ __forceinline__

namespace fastdiff::cuda {

DEVICE unsigned get_shared_base() {
  extern __shared__ __align__(1024) char bytes[];
  return unsigned(__cvta_generic_to_shared(bytes));
}

template <int kCount, bool kIncrease>
DEVICE void set_registers() {
  if constexpr (kIncrease) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A kernel starts while the one before it is ending, and touches global memory only after this.
DEVICE void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// Barriers.

DEVICE void init_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// For a whole warp.
DEVICE void arrive_for_warp(unsigned barrier) {
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(barrier) : "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
DEVICE void wait(unsigned barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE void sync_warpgroup(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// Makes this thread's writes to shared memory visible to the tensor cores and the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies.

// For a whole warp. It arrives once on the barrier, whose phase then also waits for these bytes.
DEVICE void start_bulk_copy(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile(
      "{ .reg .pred one; elect.sync _|one, -1;\n"
      "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; }"
      ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void start_copy(unsigned to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <class Value>
DEVICE Value& shared_at(unsigned address) { return *static_cast<Value*>(__cvta_shared_to_generic(address)); }

// Four 8×8 matrices, transposed on the way. Lanes 8i to 8i + 7 name the rows of matrix i in memory.
DEVICE void load_transposed(unsigned (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

DEVICE void store_transposed(unsigned row, const unsigned (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(row) : "memory");
}

// Numbers.

DEVICE float read_lane(float value, int lane) { return __shfl_sync(~0u, value, lane); }

// The same in all of a warp. The shuffle lets the compiler keep values derived from it in uniform registers.
DEVICE int get_warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The same value, but the compiler cannot hoist computations that depend on it, which would spill registers.
DEVICE unsigned make_opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <Type kType>
DEVICE unsigned pack(float low, float high) {
  unsigned pair;
  if constexpr (kType == Type::kFp8) pair = __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  else if constexpr (kType == Type::kFp16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <Type kType>
DEVICE float2 unpack(unsigned pair) {
  if constexpr (kType == Type::kFp16) return __half22float2(reinterpret_cast<const __half2&>(pair));
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Matrix multiply-accumulate. It is asynchronous.

DEVICE void fence_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups>
DEVICE void wait_for_mma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory"); }

// Stops the compiler from reading the sums any earlier than here.
template <int kCount>
DEVICE void fence_registers(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// In shared memory, in units of 16 bytes. Eight rows of one unit lie together; `plane` leads to their next unit,
// and `group` to the next eight rows.
struct Matrix {
  unsigned start, plane, group;
};

DEVICE std::uint64_t make_descriptor(Matrix matrix) {
  std::uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(matrix.start + (matrix.plane << 16)), "r"(matrix.group));
  return descriptor;
}

#define NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
  "%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51," \
  "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128 NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83," \
  "%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107," \
  "%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define WGMMA(count, shape, a, b, adds, flags)                                                           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #adds ", 0;\n"                                   \
               "wgmma.mma_async.sync.aligned." shape " {" NAMES_##count "}, %" #a ", %" #b ", adds, " flags "; }" \
               : SUMS_##count(0) : "l"(make_descriptor(weights)), "l"(make_descriptor(pixels)), "r"(int(accumulate)))
#define WGMMA_OF_WIDTH(types, flags)                                              \
  if constexpr (kCount == 32) WGMMA(32, "m64n64" types, 32, 33, 34, flags);       \
  else if constexpr (kCount == 64) WGMMA(64, "m64n128" types, 64, 65, 66, flags); \
  else WGMMA(128, "m64n256" types, 128, 129, 130, flags)

// sums (+)= weights @ pixelsᵀ, by a whole warpgroup: 64 outputs by 2·kCount pixels, over 32 bytes of channels.
template <Type kType, int kCount>
DEVICE void multiply(float (&sums)[kCount], Matrix weights, Matrix pixels, bool accumulate) {
  if constexpr (kType == Type::kFp16) { WGMMA_OF_WIDTH("k16.f32.f16.f16", "1, 1, 0, 0"); }
  else if constexpr (kType == Type::kBf16) { WGMMA_OF_WIDTH("k16.f32.bf16.bf16", "1, 1, 0, 0"); }
  else { WGMMA_OF_WIDTH("k32.f32.e4m3.e4m3", "1, 1"); }
}

}  // namespace fastdiff::cuda
