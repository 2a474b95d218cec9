// The matrix product under every convolution: C (+)= A·B, a panel of up to kPanel columns at a time.
#pragma once

#include "simd.h"

namespace fastdiff::ISA {

// Address ranges to prefetch. The product issues one cache line per step, so arithmetic hides the latency.
class PrefetchQueue {
 public:
  void add(const float* begin, Index floats) {
    if (count_ < kCapacity && floats > 0) ranges_[count_++] = {begin, begin + floats};
  }
  void clear() { count_ = next_ = 0; }

  // The start of the next `lines` to fetch, or null.
  const float* take(Index lines) {
    if (next_ == count_) return nullptr;
    Range& range = ranges_[next_];
    const float* begin = range.begin;
    if (range.end - begin > lines * kLine) {
      range.begin += lines * kLine;
    } else {
      ++next_;
    }
    return begin;
  }

 private:
  struct Range {
    const float *begin, *end;
  };
  static constexpr int kCapacity = 256;
  Range ranges_[kCapacity];
  int count_ = 0, next_ = 0;
};

struct Product {
  const float* a;  // a[row·a_row + k·a_step], so A may be read transposed
  Index a_row, a_step;
  const float* b;  // b[k·b_row + column]
  Index b_row;
  float* c;
  Index c_row;
  Index depth;  // at least 2 where the product is in 16 bits
  bool accumulate;
  // Where each float of A and B holds two 16-bit integers: the quantisation scale of each row and column.
  const float* a_scales = nullptr;
  Index a_scales_row = 0;
  const float* b_scales = nullptr;
};

// `count` register tiles, one below the other. `high_priority` is fetched before `low_priority`.
// Depth is p.depth where the loop over it is unrolled, or else 0.
template <bool Rounded, int Rows, int Vectors, int Depth>
__attribute__((noinline)) void multiply_register_tiles(const Product& p, Index row, Index count, PrefetchQueue& high_priority, PrefetchQueue& low_priority) {
  const Index a_row = Depth ? Depth : p.a_row, a_step = Rounded ? 1 : p.a_step, b_row = Rounded ? Vectors * kLanes : p.b_row, c_row = p.c_row;
  for (; count; --count, row += Rows) {
    const float *a = p.a + row * a_row, *b = p.b, *fetch = high_priority.take(p.depth);
    if (!fetch) fetch = low_priority.take(p.depth);
    const Index fetch_step = fetch || Depth ? kLine : 0;
    if (!fetch) fetch = b;
    float* c = p.c + row * c_row;
    Vec sum[Rows][Vectors];
    const auto step = [&](auto add) LAMBDA_INLINE {
      __builtin_prefetch(fetch, 0, 2);
      Vec weights[Vectors];
      UNROLL for (int j = 0; j < Vectors; ++j) weights[j] = load(b + j * kLanes);
      UNROLL for (int i = 0; i < Rows; ++i) {
        const Vec x = broadcast(a + i * a_row);
        UNROLL for (int j = 0; j < Vectors; ++j) add(sum[i][j], x, weights[j]);
      }
      a += a_step, b += b_row, fetch += fetch_step;
      if (Depth) asm volatile("" ::: "memory");  // or later steps' loads are hoisted, and spill
    };
    if constexpr (Rounded) {
      step([](Vec& sum, Vec x, Vec weight) LAMBDA_INLINE { sum = multiply_pairs(x, weight); });
      const auto accumulate = [](Vec& sum, Vec x, Vec weight) LAMBDA_INLINE { sum = accumulate_pairs(sum, x, weight); };
      if constexpr (Depth) {
        UNROLL for (int k = 1; k < Depth; ++k) step(accumulate);
      } else {
        Index k = p.depth - 1;
        do step(accumulate);
        while (--k);
      }
    } else {
      UNROLL for (int i = 0; i < Rows; ++i) UNROLL for (int j = 0; j < Vectors; ++j) {
        sum[i][j] = p.accumulate ? load(c + i * c_row + j * kLanes) : Vec{};
      }
      Index k = p.depth;
      do step([](Vec& sum, Vec x, Vec weight) LAMBDA_INLINE { sum += x * weight; });
      while (--k);
    }
    Vec b_scales[Vectors];
    UNROLL for (int j = 0; j < Vectors; ++j) b_scales[j] = Rounded ? load(p.b_scales + j * kLanes) : Vec{};
    const Index scales_row = p.a_scales_row;
    const float* a_scales = p.a_scales + row * scales_row;
    UNROLL for (int i = 0; i < Rows; ++i, c += c_row, a_scales += scales_row) {
      asm("" : "+r"(c), "+r"(a_scales));
      const Vec a_scale = Rounded ? broadcast(a_scales) : Vec{};
      UNROLL for (int j = 0; j < Vectors; ++j) {
        store(c + j * kLanes, Rounded ? __builtin_convertvector((SignedVec)sum[i][j], Vec) * a_scale * b_scales[j] : sum[i][j]);
      }
    }
  }
}

template <bool Rounded, int Rows, int Vectors, class... Arguments>
INLINE void dispatch_register_tiles(Index rows, const Product& p, Arguments&&... arguments) {
  if (rows == Rows) {
    if constexpr (Rounded && Rows >= 5 && kLanes >= 8) {  // the narrow layers, where the loop's overhead matters
      if (p.depth == 8 && p.a_row == 8) return multiply_register_tiles<Rounded, Rows, Vectors, 8>(p, arguments...);
      if (p.depth == 16 && p.a_row == 16) return multiply_register_tiles<Rounded, Rows, Vectors, 16>(p, arguments...);
    }
    return multiply_register_tiles<Rounded, Rows, Vectors, 0>(p, arguments...);
  }
  if constexpr (Rows > 1) dispatch_register_tiles<Rounded, Rows - 1, Vectors>(rows, p, arguments...);
}

// `columns` is a multiple of kLanes.
template <bool Rounded = false, int Vectors = kPanelVectors>
void multiply_panel(const Product& p, Index rows, Index columns, PrefetchQueue& high_priority, PrefetchQueue& low_priority) {
  if constexpr (Vectors > 1) {
    if (columns < Vectors * kLanes) return multiply_panel<Rounded, Vectors - 1>(p, rows, columns, high_priority, low_priority);
  }
  constexpr int kRows = Vectors == kPanelVectors ? 6 : 8;
  // Rows are split evenly, since a last tile of one or two rows would be latency-bound.
  const int tiles = int(rows + kRows - 1) / kRows, tile_rows = int(rows) / tiles, extra = int(rows) % tiles;
  if (extra) dispatch_register_tiles<Rounded, kRows, Vectors>(tile_rows + 1, p, 0, extra, high_priority, low_priority);
  dispatch_register_tiles<Rounded, kRows, Vectors>(tile_rows, p, extra * (tile_rows + 1), tiles - extra, high_priority, low_priority);
}

// With B row-major, and its rows and C's padded to whole vectors.
inline void multiply(Product p, Index rows, Index columns) {
  PrefetchQueue none;
  for (Index c = 0; c < columns; c += kPanel, p.b += kPanel, p.c += kPanel) {
    multiply_panel(p, rows, minimum(kPanel, round_up(columns - c, kLanes)), none, none);
  }
}

// Packed weights are a (depth, width) matrix split into consecutive row-major panels.
INLINE Index packed_offset(Index k, Index column, Index depth, Index width) {
  const Index first = column / kPanel * kPanel;
  return first * depth + k * minimum(kPanel, width - first) + column - first;
}

}  // namespace fastdiff::ISA
