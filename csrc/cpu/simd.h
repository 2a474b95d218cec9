// The vector type of the instruction set that this translation unit is compiled for.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#include "engine.h"

#define INLINE inline __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace fastdiff::ISA {

// kPanelVectors × 6 accumulators, with a row of weights and one broadcast, fill the register file.
#if defined(__AVX512F__)
constexpr Index kLanes = 16, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kPanelVectors = 2;
#else
constexpr Index kLanes = 4, kPanelVectors = 2;
#endif
constexpr Index kPanel = kLanes * kPanelVectors;
constexpr Index kLine = 16;  // floats in a cache line
constexpr Index kCachedFloats = 64 << 10;  // so many stay in the second-level cache beside a block of tiles

using Vec = float __attribute__((vector_size(4 * kLanes)));
using SignedVec = int __attribute__((vector_size(4 * kLanes)));
using IntVec = unsigned __attribute__((vector_size(4 * kLanes)));

// Not std::min: the linker keeps one copy of a standard template, and might keep this instruction set's.
INLINE Index minimum(Index a, Index b) { return a < b ? a : b; }
INLINE Index maximum(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
// A stride of an odd number of cache lines spreads parallel streams over all of the cache's sets.
INLINE Index pad_to_odd_lines(Index floats) { return (ceil_div(floats, kLine) | 1) * kLine; }
// A row stride for `channels`. Long rows are padded, as six of them would share a set of the cache.
INLINE Index row_stride(Index channels) { return channels >= 256 ? pad_to_odd_lines(channels) : round_up(channels, kLanes); }

INLINE Vec splat(float x) { return x - Vec{}; }

// Every lane gets the bits at p, which need not be a number.
INLINE Vec broadcast(const float* p) {
  unsigned bits;
  std::memcpy(&bits, p, sizeof bits);
  return (Vec)(bits - IntVec{});
}

INLINE Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

#if defined(__AVX2__) && !defined(__AVX512F__)
INLINE __m256i make_lane_mask(Index count) { return (__m256i)(SignedVec{0, 1, 2, 3, 4, 5, 6, 7} < int(count)); }
#endif

// The first `count` lanes, or all if there are fewer; the rest read as zero.
INLINE Vec load(const float* p, Index count) {
  if (count >= kLanes) return load(p);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, p);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p, make_lane_mask(count));
#else
  Vec v{};
  for (Index i = 0; i < count; ++i) v[i] = p[i];
  return v;
#endif
}

INLINE void store(float* p, Vec v, Index count) {
  if (count >= kLanes) return store(p, v);
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(p, (1u << count) - 1, v);
#else
  // AVX2's masked store is slow on AMD, and a loop would become a call of memcpy.
  float lanes[kLanes], *from = lanes;
  store(lanes, v);
  UNROLL for (Index piece = kLanes / 2; piece; piece /= 2) {
    if (count & piece) std::memcpy(p, from, piece * sizeof(float)), p += piece, from += piece;
  }
#endif
}

// A non-temporal store, which saves reading the line first. It is faster only where a vector is a whole line.
constexpr bool kStreams = kLanes == kLine;
INLINE void stream(float* p, Vec v) {
#ifdef __AVX512F__
  _mm512_stream_ps(p, v);
#else
  store(p, v);
#endif
}

// Outputs beyond this many floats (16 MiB) would leave the last-level cache before they are read again.
INLINE bool should_stream(Index pixels, Index channels) {
  return kStreams && channels % kLanes == 0 && pixels * channels >= 4 << 20;
}

// x, clamped to ±limit.
INLINE Vec clamp(Vec x, float limit) {
#if defined(__AVX512F__)
  return _mm512_range_ps(x, splat(limit), 2);
#elif defined(__AVX2__)
  return _mm256_max_ps(_mm256_min_ps(x, splat(limit)), splat(-limit));
#else
  x = x < limit ? x : splat(limit);
  return x > -limit ? x : splat(-limit);
#endif
}

// For a positive limit. Compared as integers, which leaves the floating-point multipliers free.
INLINE Vec clamp_max(Vec x, float limit) {
  const SignedVec bits = (SignedVec)x, limit_bits = (SignedVec)splat(limit);
  return (Vec)(bits < limit_bits ? bits : limit_bits);
}

INLINE Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (Index i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

template <int First, int... I>
INLINE Vec deinterleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * I + First)...);
#else
  return __builtin_shuffle(a, b, IntVec{(2 * I + First)...});
#endif
}

// Lanes First, First + 2, … of a and then of b.
template <int First>
INLINE Vec deinterleave(Vec a, Vec b) {
  return deinterleave<First>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Each of a and b holds the partial sums of Count / 2 terms, and the result those of all Count, in order.
template <int Count>
INLINE Vec add_lane_pairs(Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The two halves of a register are joined last, since that is the slow shuffle.
  if (Count == kLanes) return _mm256_blend_ps(a, b, 0xf0) + _mm256_permute2f128_ps(a, b, 0x21);
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
#else
  return deinterleave<0>(a, b) + deinterleave<1>(a, b);
#endif
}

// Of kLanes vectors. Each round moves one bit of a value's index from its lane to its vector.
INLINE void transpose(Vec* rows) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = deinterleave<0>(rows[2 * i], rows[2 * i + 1]);
      next[i + kLanes / 2] = deinterleave<1>(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

constexpr float kRounder = 12582912.f;  // 1.5·2²³: adding it leaves the nearest integer in the low bits

// The low 16 bits of each lane hold the nearest integer.
INLINE IntVec round_to_int(Vec x) { return (IntVec)(x + kRounder); }

// The low 16 bits of each lane, stored over kLanes / 2 floats.
INLINE void store_halves(float* p, IntVec v) {
  using Halves = unsigned short __attribute__((vector_size(2 * kLanes)));
  const Halves halves = __builtin_convertvector(v, Halves);
  std::memcpy(p, &halves, sizeof halves);
}

// Each lane gets the low 16 bits of both.
INLINE Vec pack_pairs(IntVec low, IntVec high) {
#if defined(__AVX512F__)
  return (Vec)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)low, (__m512i)(high << 16));
#elif defined(__AVX2__)
  return (Vec)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
#else
  return (Vec)((low & 0xffff) | high << 16);
#endif
}

// a.low·b.low + a.high·b.high, where each lane of a and b holds two signed 16-bit halves.
// In assembly, since with the intrinsics GCC copies every sum to another register and back.
INLINE Vec multiply_pairs(Vec a, Vec b) {
#ifdef __AVX2__
  Vec products;
  asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
#else
  const auto high = [](IntVec x) { return (SignedVec)x >> 16; };
  return (Vec)((IntVec)(high((IntVec)a) * high((IntVec)b)) + (IntVec)(high((IntVec)a << 16) * high((IntVec)b << 16)));
#endif
}

INLINE Vec accumulate_pairs(Vec sum, Vec a, Vec b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX2__)
  Vec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#else
  sum = (Vec)((IntVec)sum + (IntVec)multiply_pairs(a, b));
#endif
  return sum;
}

// job(i, n) over [0, count), where n is a compile-time number of items: MaxGroup, or fewer at the end.
template <int MaxGroup, class Job>
INLINE void for_each_group(Index count, Job job, Index i = 0) {
  for (; i + MaxGroup <= count; i += MaxGroup) job(i, std::integral_constant<int, MaxGroup>{});
  if constexpr (MaxGroup > 1) for_each_group<(MaxGroup + 1) / 2>(count, job, i);
}

INLINE int thread_index() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// Held by each thread while it works. Subnormal numbers, which small gradients reach, are flushed to zero
// because they cost a hundred cycles each; streamed stores are made visible at the end.
struct WorkerScope {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  WorkerScope() { _mm_setcsr(saved | 0x8040); }
  ~WorkerScope() {
    _mm_sfence();
    _mm_setcsr(saved);
  }
#endif
};

}  // namespace fastdiff::ISA
