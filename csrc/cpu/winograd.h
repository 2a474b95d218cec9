// Winograd F(4×4, 3×3) at the points 0, 1, −1, 2, −2, ∞:  Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A.
// A 4×4 tile of outputs costs 36 products for each pair of channels, where the direct sum costs 144.
#pragma once

#include "simd.h"

namespace fastdiff::ISA {

// Resampling makes one point idle, which leaves 25 products. Repeated inputs and summed outputs cancel at
// −1; odd outputs do not depend on 0; and inputs at odd indices alone do not reach ∞.
constexpr int idle_point(Mode mode) {
  return mode == Mode::kSame ? -1 : mode == Mode::kDown ? 0 : mode == Mode::kDownTransposed ? 5 : 2;
}

constexpr bool is_used(Mode mode, int i, int j) { return i != idle_point(mode) && j != idle_point(mode); }
constexpr int used_positions(Mode mode) { return mode == Mode::kSame ? 36 : 25; }

// job(mode), with the mode as a compile-time constant.
template <class Job>
INLINE void with_mode(Mode mode, Job job) {
  switch (mode) {
    case Mode::kSame: return job(std::integral_constant<Mode, Mode::kSame>{});
    case Mode::kUp: return job(std::integral_constant<Mode, Mode::kUp>{});
    case Mode::kDown: return job(std::integral_constant<Mode, Mode::kDown>{});
    case Mode::kUpTransposed: return job(std::integral_constant<Mode, Mode::kUpTransposed>{});
    case Mode::kDownTransposed: return job(std::integral_constant<Mode, Mode::kDownTransposed>{});
  }
}

struct InputRule {  // Bᵀ
  static constexpr int kIn = 6, kOut = 6;
  static INLINE void apply(const Vec* d, Vec* t) {
    const Vec even1 = d[4] - 4.f * d[2], odd1 = d[3] - 4.f * d[1], even2 = d[4] - d[2], odd2 = d[3] - d[1];
    t[0] = 4.f * d[0] + (even1 - d[2]);
    t[1] = even1 + odd1;
    t[2] = even1 - odd1;
    t[3] = even2 + 2.f * odd2;
    t[4] = even2 - 2.f * odd2;
    t[5] = (d[5] - d[3]) - 4.f * odd2;
  }
};

struct WeightRule {  // G
  static constexpr int kIn = 3, kOut = 6;
  static INLINE void apply(const Vec* g, Vec* u) {
    const Vec even1 = (g[0] + g[2]) * (-1.f / 6), even2 = (0.25f * g[0] + g[2]) * (1.f / 6);
    u[0] = 0.25f * g[0];
    u[1] = even1 - g[1] * (1.f / 6);
    u[2] = even1 + g[1] * (1.f / 6);
    u[3] = even2 + g[1] * (1.f / 12);
    u[4] = even2 - g[1] * (1.f / 12);
    u[5] = g[2];
  }
};

struct OutputRule {  // Aᵀ
  static constexpr int kIn = 6, kOut = 4;
  static INLINE void apply(const Vec* m, Vec* y) {
    const Vec sum1 = m[1] + m[2], difference1 = m[1] - m[2], sum2 = m[3] + m[4], difference2 = m[3] - m[4];
    y[0] = m[0] + sum1 + sum2;
    y[1] = difference1 + 2.f * difference2;
    y[2] = sum1 + 4.f * sum2;
    y[3] = difference1 + 8.f * difference2 + m[5];
  }
};

struct OutputGradientRule {  // A
  static constexpr int kIn = 4, kOut = 6;
  static INLINE void apply(const Vec* y, Vec* m) {
    const Vec even1 = y[0] + y[2], odd1 = y[1] + y[3], even2 = y[0] + 4.f * y[2], odd2 = y[1] + 4.f * y[3];
    m[0] = y[0];
    m[1] = even1 + odd1;
    m[2] = even1 - odd1;
    m[3] = even2 + 2.f * odd2;
    m[4] = even2 - 2.f * odd2;
    m[5] = y[3];
  }
};

struct WeightGradientRule {  // Gᵀ
  static constexpr int kIn = 6, kOut = 3;
  static INLINE void apply(const Vec* u, Vec* g) {
    const Vec sum1 = (u[1] + u[2]) * (-1.f / 6), sum2 = u[3] + u[4];
    g[0] = 0.25f * u[0] + sum1 + sum2 * (1.f / 24);
    g[1] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12);
    g[2] = sum1 + sum2 * (1.f / 6) + u[5];
  }
};

// Apply a rule down the columns and then along the rows: read(i, j) → write(i, j, value).
template <class Rule, class Read, class Write>
INLINE void transform(Read read, Write write) {
  Vec half[Rule::kOut][Rule::kIn], in[Rule::kIn], out[Rule::kOut];
  UNROLL for (int j = 0; j < Rule::kIn; ++j) {
    UNROLL for (int i = 0; i < Rule::kIn; ++i) in[i] = read(i, j);
    Rule::apply(in, out);
    UNROLL for (int i = 0; i < Rule::kOut; ++i) half[i][j] = out[i];
  }
  UNROLL for (int i = 0; i < Rule::kOut; ++i) {
    Rule::apply(half[i], out);
    UNROLL for (int j = 0; j < Rule::kOut; ++j) write(i, j, out[j]);
  }
}

// Transformed values lie in one matrix for each position, `stride` floats apart.
template <Mode M, class Rule, class Read>
INLINE void to_positions(Read read, float* first, Index stride) {
  transform<Rule>(read, [&](int i, int j, Vec value) LAMBDA_INLINE {
    if (!is_used(M, i, j)) return;
    store(first, value);
    first += stride;
    asm("" : "+r"(first));  // one running pointer; the compiler would otherwise keep 36 on the stack
  });
}

// `offset` is added at the point (1, 1), whose powers are all 1, so the output rule adds it to every pixel.
template <Mode M, class Rule, class Write>
INLINE void from_positions(const float* first, Index stride, Write write, Vec offset = Vec{}) {
  // The rules are the same along both axes, so positions are read in their stored order, as the transpose.
  transform<Rule>(
      [&](int j, int i) LAMBDA_INLINE {
        if (!is_used(M, i, j)) return Vec{};
        const Vec value = load(first);
        first += stride;
        asm("" : "+r"(first));
        return i == 1 && j == 1 ? value + offset : value;
      },
      [&](int j, int i, Vec value) LAMBDA_INLINE { write(i, j, value); });
}

}  // namespace fastdiff::ISA
