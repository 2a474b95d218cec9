// Rounding the operands of a matrix product to 16 bits.
//
// Each row of A and each column of B has its own scale, which gives it a Euclidean norm of kTargetNorm. No entry
// then exceeds 16 bits. By Cauchy–Schwarz no sum exceeds about 2³⁰, whatever the values and the depth.
#pragma once

#include "gemm.h"

namespace fastdiff::ISA {

constexpr float kTargetNorm = 32700;  // under 2¹⁵ by more than a float32 sum of squares can be wrong

// A square that overflows makes the scale infinite and the products NaN. One that underflows is below the added epsilon.
INLINE Vec compute_scales(Vec squares) { return square_root(squares + 1e-34f) * (1 / kTargetNorm); }

// Lane i is the sum of all lanes of term(First + i), for the terms before End.
template <int End, int First = 0, int Count = kLanes, class Term>
INLINE Vec sum_lanes(Term term) {
  if constexpr (First >= End) {
    return Vec{};
  } else if constexpr (Count == 1) {
    return term(First);
  } else {
    return add_lane_pairs<Count>(sum_lanes<End, First, Count / 2>(term), sum_lanes<End, First + Count / 2, Count / 2>(term));
  }
}

// Rows of 16-bit values. Two of them occupy one float: the same lane of two vectors, which takes no
// shuffle, or neighbours in a last, odd vector.
struct RoundedRows {
  float* pairs;
  Index row;     // stride
  float* scales;  // one for each row, with room for a whole last vector
};

// Rows of floats in whole vectors. Vectors is their number where that is small enough to unroll, or else 0.
template <int Vectors>
struct ExactRows {
  const float* values;
  Index row, any_depth;

  INLINE Index depth() const { return Vectors ? Vectors * kLanes : any_depth; }

  // The sum of squares of each of kLanes rows.
  INLINE Vec measure() const {
    Vec squares[kLanes] = {};
    for (Index c = 0; c < depth(); c += kLanes) {
      const float* in = values + c;
      UNROLL for (int i = 0; i < kLanes; ++i, in += row) {
        if (!Vectors) asm("" : "+r"(in));
        squares[i] += load(in) * load(in);
      }
    }
    return sum_lanes<kLanes>([&](int i) LAMBDA_INLINE { return squares[i]; });
  }

  template <int Rows>
  INLINE void round(const float* gains, float* out, Index out_row) const {
    const float* in = values;
    _Pragma("GCC unroll 4") for (int i = 0; i < Rows; ++i, in += row, out += out_row) {
      const Vec gain = splat(gains[i]);
      Index c = 0;
      for (; c + kLanes < depth(); c += 2 * kLanes) {
        store(out + c / 2, pack_pairs(round_to_int(load(in + c) * gain), round_to_int(load(in + c + kLanes) * gain)));
      }
      if (c < depth()) store_halves(out + c / 2, round_to_int(load(in + c) * gain));
    }
  }
};

// A (depth, width) matrix as panels of pairs of rows, followed by a scale for each column.
struct RoundedColumns {
  Index full, pairs, width;  // `full` of the pairs come from two vectors

  RoundedColumns(Index depth, Index columns)
      : full(ceil_div(depth, kLanes) / 2 * kLanes), pairs(maximum(full, ceil_div(maximum(depth, 4), 2))), width(round_up(columns, kLanes)) {}
  Index floats() const { return (pairs + 1) * width; }

  // Round the vector of columns at c, whose row k is read(k).
  template <class Read>
  INLINE void round(Read read, Index depth, Index c, float* matrix) const {
    Vec even{}, odd{};
    for (Index k = 0; k + 1 < depth; k += 2) even += read(k) * read(k), odd += read(k + 1) * read(k + 1);
    if (depth % 2) even += read(depth - 1) * read(depth - 1);
    const Vec scales = compute_scales(even + odd), gains = 1.f / scales;
    store(matrix + pairs * width + c, scales);
    float* out = matrix + packed_offset(0, c, pairs, width);
    const Index out_row = packed_offset(1, c, pairs, width) - packed_offset(0, c, pairs, width);
    const auto rounded = [&](Index k) LAMBDA_INLINE { return k < depth ? round_to_int(read(k) * gains) : IntVec{}; };
    for (Index pair = 0; pair < pairs; ++pair, out += out_row) {
      const Index low = pair < full ? 2 * pair - pair % kLanes : 2 * pair, high = low + (pair < full ? kLanes : 1);
      store(out, pack_pairs(rounded(low), rounded(high)));
    }
  }
};

struct RoundedOperand {
  const float* pairs;
  Index row;
  const float* scales;
  Index scales_row;
};

// c = a·b. If b is `uncached`, each panel is fetched during the one before.
inline void multiply_rounded(const RoundedOperand& a, Index rows, const RoundedColumns& layout, const float* b, float* c,
                             Index c_row, bool uncached, PrefetchQueue& low_priority) {
  const Index depth = layout.pairs, width = layout.width;
  PrefetchQueue high_priority;
  for (Index left = 0; left < width; left += kPanel) {
    const Index columns = minimum(kPanel, width - left);
    const float* panel = b + left * depth;
    high_priority.clear();
    if (uncached) high_priority.add(panel + columns * depth, columns * depth);
    multiply_panel<true>({a.pairs, a.row, 1, panel, columns, c + left, c_row, depth, false, a.scales, a.scales_row, b + depth * width + left},
                         rows, columns, high_priority, low_priority);
  }
}

}  // namespace fastdiff::ISA
