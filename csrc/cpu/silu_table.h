// SiLU from a table that lies in AVX-512's registers, which is twice as fast as going through e^x.
//
// silu(z) = max(z, 0) − g(|z|), where g(u) = u / (1 + eᵘ) is a polynomial on each of 32 pieces. They are the
// eighths of the octaves of kIndexScale·u + 1, so that five of that number's bits are the index.
#pragma once

#include "simd.h"

#ifdef __AVX512F__
namespace fastdiff::ISA {

// Degree 4 is as good as float32. Degree 2 is within 2e-4, which is finer than 16-bit products.
template <int Degree>
class LookupSilu {
 public:
  INLINE LookupSilu() {
    static constexpr Table kTable;
    UNROLL for (int i = 0; i <= Degree; ++i) low_[i] = load(kTable.powers[i]), high_[i] = load(kTable.powers[i] + kLanes);
  }

  INLINE Vec operator()(Vec z) const {
    const Vec u = magnitude(z), positive = _mm512_maskz_max_ps(0xffff, Vec{}, z);  // which keeps a NaN
    Vec sum = power(Degree, u);
    UNROLL for (int i = Degree - 1; i > 0; --i) sum = sum * u + power(i, u);
    return (positive - power(0, u)) - sum * u;
  }

 private:
  static constexpr float kIndexScale = 0.75f, kLast = 19.99f;  // g is 4e-8 there

  // Each polynomial meets g at Chebyshev's extrema. These include the piece's ends, so the pieces join.
  struct Table {
    float powers[Degree + 1][32] = {};

    constexpr Table() {
      constexpr double kExtrema[] = {0, 0.14644661, 0.5, 0.85355339, 1};
      for (int piece = 0; piece < 32; ++piece) {
        double u[Degree + 1] = {}, c[Degree + 1] = {};
        for (int i = 0; i <= Degree; ++i) {
          u[i] = ((1 << piece / 8) * (1 + (piece % 8 + kExtrema[i * 4 / Degree]) / 8) - 1) / kIndexScale;
          c[i] = g(u[i]);
        }
        // Newton's divided differences, multiplied out.
        for (int k = 1; k <= Degree; ++k) {
          for (int i = Degree; i >= k; --i) c[i] = (c[i] - c[i - 1]) / (u[i] - u[i - k]);
        }
        for (int k = Degree - 1; k >= 0; --k) {
          for (int i = k; i < Degree; ++i) c[i] -= u[k] * c[i + 1];
        }
        for (int i = 0; i <= Degree; ++i) powers[i][(piece + 127 * 8) % 32] = c[i];  // 127: the exponent's bias
      }
    }

    static constexpr double g(double u) {
      double divisor = 2, term = 1;
      for (int k = 1; k < 80; ++k) divisor += term *= u / k;
      return u / divisor;
    }
  };

  static INLINE Vec magnitude(Vec z) { return _mm512_range_ps(z, splat(kLast), 10); }

  INLINE Vec power(int i, Vec u) const {
    return _mm512_permutex2var_ps(low_[i], (__m512i)((IntVec)(kIndexScale * u + 1.f) >> 20), high_[i]);
  }

  Vec low_[Degree + 1], high_[Degree + 1];
};

}  // namespace fastdiff::ISA
#endif
