// SiLU, to float32's precision or to the lower one that 16-bit products need.
#pragma once

#include "silu_table.h"
#include "simd.h"

namespace fastdiff::ISA {

// 1 + e^−x, for N vectors. The N dependency chains are interleaved, since one alone is latency-bound.
template <int N>
INLINE void compute_logistic_divisors(const Vec* x, Vec* divisors) {
  // e^−x = 2^k · 2^f, with k whole and |f| ≤ 1/2. The polynomial interpolates 2^f to 1e-7.
  constexpr float kPowers[] = {0.00967603192f, 0.0555035711f, 0.240221075f, 0.693147188f, 1.00000008f};
  constexpr float kRate = -1.442695041f, kBiased = kRounder + 127;  // which leaves the exponent bits of 2^k
  Vec f[N], k[N], power[N];
  UNROLL for (int i = 0; i < N; ++i) f[i] = clamp(x[i], 83.f);
  UNROLL for (int i = 0; i < N; ++i) k[i] = f[i] * kRate + kBiased;
  UNROLL for (int i = 0; i < N; ++i) f[i] = f[i] * kRate + (kBiased - k[i]), power[i] = splat(0.00133908634f);
  UNROLL for (int j = 0; j < 5; ++j) UNROLL for (int i = 0; i < N; ++i) power[i] = power[i] * f[i] + kPowers[j];
  UNROLL for (int i = 0; i < N; ++i) divisors[i] = power[i] * (Vec)((IntVec)k[i] << 23) + 1.f;
}

#ifdef __AVX512F__
constexpr float kApproximateSiluGain = 1;
#else
constexpr float kApproximateSiluGain = 0.0318053707f;
#endif

// In place. An approximate SiLU takes kApproximateSiluGain·z for z, and is within 2e-4.
template <int N, bool Approximate>
INLINE void apply_silu(Vec* x) {
#ifdef __AVX512F__
  const LookupSilu<Approximate ? 2 : 4> silu;
  UNROLL for (int i = 0; i < N; ++i) x[i] = silu(x[i]);
#else
  Vec divisors[N];
  if constexpr (Approximate) {
    // With u = k·z, silu(z) = u / (k + k·e^−z). The last term is a cubic's sixteenth power, and the gain k makes
    // that cubic monic, which saves a multiplication.
    constexpr float kCoefficients[] = {-1.56715623f, 1.58434366f, -0.806106909f};
    Vec u[N], root[N];
    UNROLL for (int i = 0; i < N; ++i) u[i] = clamp_max(x[i], 16 * kApproximateSiluGain), root[i] = u[i] + kCoefficients[0];
    UNROLL for (int j = 1; j < 3; ++j) UNROLL for (int i = 0; i < N; ++i) root[i] = root[i] * u[i] + kCoefficients[j];
    UNROLL for (int j = 0; j < 3; ++j) UNROLL for (int i = 0; i < N; ++i) root[i] *= root[i];
    UNROLL for (int i = 0; i < N; ++i) divisors[i] = root[i] * root[i] + kApproximateSiluGain;
  } else {
    compute_logistic_divisors<N>(x, divisors);
  }
  UNROLL for (int i = 0; i < N; ++i) x[i] /= divisors[i];
#endif
}

}  // namespace fastdiff::ISA
