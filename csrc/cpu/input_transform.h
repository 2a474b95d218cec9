// From an image to the Winograd domain, fused with the norm and SiLU and with rounding to 16 bits.
//
// Each row of tiles takes two passes. The vertical pass activates four new pixels in each column and transforms
// them with the two above, so neighbouring tiles share their two common columns. The horizontal pass finishes
// each tile.
#pragma once

#include "int16.h"
#include "norm.h"
#include "tiling.h"
#include "winograd.h"

namespace fastdiff::ISA {

// The vertical pass writes a strip: (vectors of channels, columns, kStripColumn). A column holds its six
// transformed vectors, and then its last two activated pixels, which the next row of tiles needs.
constexpr Index kCarry = 6 * kLanes, kStripColumn = 8 * kLanes;

INLINE Index strip_stride(Index tile_columns) { return (4 * tile_columns + 2) * kStripColumn; }
INLINE Index strip_floats(Index channels, Index tile_columns) { return ceil_div(channels, kLanes) * strip_stride(tile_columns); }
INLINE Index tile_floats(Index channels) { return 36 * row_stride(round_up(channels, kLanes)); }
// One thread's work space: a strip, and two transformed tiles that are yet to be rounded.
INLINE Index scratch_floats(Index channels) {
  return pad_to_odd_lines(strip_floats(channels, kPatchColumns) + 2 * tile_floats(channels));
}

enum class Activation { kNone, kExact, kApproximate };

// One vector of channels in `Rows` rows of pixels.
template <int Rows>
struct RowSource {
  // [1] is the second input, where the vector spans both. A row outside the image has a scale and shift of zero.
  const float* rows[2][Rows];
  Index stride[2], lanes[2];
  int column_shift;  // 1 where the grid has twice the input's resolution
  Vec mean, scale[Rows], shift[Rows];

  template <bool Partial>
  INLINE Vec load_pixel(int row, Index column) const {
    const Index x = column >> column_shift;
    const float* const first = rows[0][row] + x * stride[0];
    if (!Partial) return load(first);
    if (!lanes[1]) return load(first, lanes[0]);
    float joined[2 * kLanes];
    store(joined, load(first, lanes[0]));
    store(joined + lanes[0], load(rows[1][row] + x * stride[1], lanes[1]));
    return load(joined);
  }

  template <Activation A, bool Partial>
  INLINE void activate_column(Index column, Vec* values) const {
    UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec x = load_pixel<Partial>(i, column);
      values[i] = A == Activation::kNone ? x * scale[i] : (A == Activation::kExact ? x - mean : x) * scale[i] + shift[i];
    }
    if constexpr (A != Activation::kNone) apply_silu<Rows, A == Activation::kApproximate>(values);
  }
};

// Columns begin, begin + step, … before `end`. With two rows, this only fills the carry.
template <Activation A, bool Partial, int Rows>
void transform_columns(const RowSource<Rows>& source, Index begin, Index end, Index step, float* out) {
  for (Index column = begin; column < end; column += step, out += step * kStripColumn) {
    Vec pixels[Rows];
    source.template activate_column<A, Partial>(column, pixels);
    asm volatile("" ::: "memory");  // or the carry is loaded before SiLU, and spills
    if constexpr (Rows == 4) {
      const Vec window[6] = {load(out + kCarry), load(out + kCarry + kLanes), pixels[0], pixels[1], pixels[2], pixels[3]};
      Vec transformed[6];
      InputRule::apply(window, transformed);
      UNROLL for (int i = 0; i < 6; ++i) store(out + i * kLanes, transformed[i]);
    }
    store(out + kCarry, pixels[Rows - 2]);
    store(out + kCarry + kLanes, pixels[Rows - 1]);
  }
}

// The vertical pass over rows [y, y + Rows) of the grid, across the patch and its halo.
template <bool Rounded, int Rows>
void fill_strip(const Conv& conv, const Tiling& grid, const Patch& patch, Index y, float* strip) {
  constexpr Activation kActivation = Rounded ? Activation::kApproximate : Activation::kExact;
  const Images& x = conv.input;
  const bool zero_stuffed = conv.mode == Mode::kDownTransposed;  // values at odd indices, and zeros between
  const Index channels = x.total_channels(), first = patch.x - 1, count = 4 * patch.columns + 2;
  const Index begin = maximum(first, 0) | zero_stuffed, end = minimum(first + count, grid.w);
  RowSource<Rows> source;
  source.column_shift = conv.mode == Mode::kUp || zero_stuffed;
  Index row_start[Rows];
  bool is_inside[Rows];
  UNROLL for (int i = 0; i < Rows; ++i) {
    const Index clamped = maximum(0, minimum(y + i, grid.h - 1));
    row_start[i] = (patch.n * x.h + (clamped >> source.column_shift)) * x.w;
    is_inside[i] = clamped == y + i && (!zero_stuffed || clamped % 2);
  }

  for (Index c = 0; c < channels; c += kLanes, strip += strip_stride(patch.columns)) {
    if constexpr (Rows == 2) {  // the start of a patch: columns of padding stay zero for all of it
      const auto clear = [&](Index from, Index to) LAMBDA_INLINE {
        for (Index at = (from - first) * kStripColumn; at < (to - first) * kStripColumn; at += kLanes) {
          store(strip + at, Vec{});
          asm("");  // or it becomes a call of memset
        }
      };
      clear(first, zero_stuffed ? end : begin);
      clear(end, first + count);
    }
    const int part = c >= x.channels[0];
    const Index offset = c - part * x.channels[0], lanes = minimum(kLanes, channels - c);
    source.stride[0] = x.channels[part], source.stride[1] = x.channels[1];
    source.lanes[0] = minimum(kLanes, x.channels[part] - offset), source.lanes[1] = lanes - source.lanes[0];
    Vec scale = splat(1), shift{};
    if (conv.affine) {
      const Normaliser norm(conv.affine + patch.n * kAffineRows * channels, channels, c, lanes);
      source.mean = norm.mean;
      scale = Rounded ? kApproximateSiluGain * norm.scale : norm.scale;
      shift = Rounded ? kApproximateSiluGain * (norm.shift - norm.mean * norm.scale) : norm.shift;
    }
    UNROLL for (int i = 0; i < Rows; ++i) {
      source.rows[0][i] = x.part[part] + row_start[i] * source.stride[0] + offset;
      source.rows[1][i] = x.part[1] + row_start[i] * source.stride[1];
      source.scale[i] = is_inside[i] ? scale : Vec{}, source.shift[i] = is_inside[i] ? shift : Vec{};
    }
    const bool partial = source.lanes[0] < kLanes;
    const auto transform = conv.affine ? partial ? transform_columns<kActivation, true, Rows> : transform_columns<kActivation, false, Rows>
                           : partial   ? transform_columns<Activation::kNone, true, Rows>
                                       : transform_columns<Activation::kNone, false, Rows>;
    transform(source, begin, end, 1 + zero_stuffed, strip + (begin - first) * kStripColumn);
  }
}

// visit(tile's index in the patch, its first column in the strip), for each tile after its vertical pass.
template <bool Rounded, class Visit>
INLINE void for_each_tile(const Conv& conv, const Tiling& grid, const Patch& patch, float* strip, Visit visit) {
  fill_strip<Rounded, 2>(conv, grid, patch, patch.y - 1, strip);
  for (Index row = 0, tile = 0; row < patch.rows; ++row) {
    fill_strip<Rounded, 4>(conv, grid, patch, patch.y + 4 * row + 1, strip);
    for (Index column = 0; column < patch.columns; ++column) visit(tile++, strip + 4 * column * kStripColumn);
  }
}

// The horizontal pass for row i of a tile: write(index, value) for each of its used positions.
template <Mode M, class Write>
INLINE void transform_row(const float* columns, int i, Write write) {
  Vec window[6], transformed[6];
  UNROLL for (int j = 0; j < 6; ++j) window[j] = load(columns + j * kStripColumn + i * kLanes);
  InputRule::apply(window, transformed);
  UNROLL for (int j = 0, used = 0; j < 6; ++j) if (j != idle_point(M)) write(used++, transformed[j]);
}

template <Mode M>
void read_patch(const Conv& conv, const Tiling& grid, const Patch& patch, float* scratch, const Domain& to) {
  const Index channels = conv.input.total_channels(), position = to.position, stride = strip_stride(patch.columns);
  for_each_tile<false>(conv, grid, patch, scratch, [&](Index tile, const float* columns) LAMBDA_INLINE {
    for (Index c = 0; c < channels; c += kLanes, columns += stride) {
      float* out = to.at(0, tile) + c;
      UNROLL for (int i = 0; i < 6; ++i) {
        if (i == idle_point(M)) continue;
        transform_row<M>(columns, i, [&](int, Vec value) LAMBDA_INLINE {
          store(out, value);
          out += position;
          asm("" : "+r"(out));  // one running pointer; the compiler would otherwise keep 36 on the stack
        });
      }
    }
  });
}

// A tile's horizontal pass, into one row of `depth` floats for each position, and each row's sum of squares.
template <Mode M>
INLINE void transform_and_measure(const float* columns, Index stride, Index depth, float* out, float* squared_norms) {
  constexpr int kSide = M == Mode::kSame ? 6 : 5;
  const Index row = row_stride(depth);
  _Pragma("GCC unroll 1") for (int i = 0; i < 6; ++i) {
    if (i == idle_point(M)) continue;
    Vec squares[kSide];
    transform_row<M>(columns, i, [&](int j, Vec value) LAMBDA_INLINE { store(out + j * row, value), squares[j] = value * value; });
    const float* in = columns + stride;
    for (Index c = kLanes; c < depth; c += kLanes, in += stride) {
      transform_row<M>(in, i, [&](int j, Vec value) LAMBDA_INLINE { store(out + j * row + c, value), squares[j] += value * value; });
    }
    const auto term = [&](int j) LAMBDA_INLINE { return squares[j]; };
    store(squared_norms, sum_lanes<kSide>(term));
    if constexpr (kSide > kLanes) store(squared_norms + kLanes, sum_lanes<kSide, kLanes>(term));
    out += kSide * row, squared_norms += kSide;
  }
}

// Vectors is the number of vectors of channels where that is small enough to unroll, or else 0.
template <Mode M, int Vectors>
void round_patch(const Conv& conv, const Tiling& grid, const Patch& patch, float* scratch, const RoundedDomain& to) {
  constexpr int kUsed = used_positions(M);
  const Index channels = conv.input.total_channels(), depth = Vectors ? Vectors * kLanes : round_up(channels, kLanes);
  const Index stride = strip_stride(patch.columns), tiles = patch.tiles(), position = to.pairs.position;
  float *current = scratch + strip_floats(channels, patch.columns), *previous = current + tile_floats(channels);
  float squared_norms[kScalesPerTile] = {}, gains[kScalesPerTile];
  const auto find_scales = [&](Index tile) LAMBDA_INLINE {
    UNROLL for (int p = 0; p < kUsed; p += kLanes) {
      const Vec scales = compute_scales(load(squared_norms + p));
      store(to.scales + tile * kScalesPerTile + p, scales);
      store(gains + p, 1.f / scales);
    }
  };
  const auto round_tile = [&](Index tile) LAMBDA_INLINE {
    ExactRows<Vectors>{previous, row_stride(depth), depth}.template round<kUsed>(gains, to.pairs.at(0, tile), position);
  };
  // Each tile is rounded after the next one's transform, which hides the square roots and divisions.
  for_each_tile<true>(conv, grid, patch, scratch, [&](Index tile, const float* columns) LAMBDA_INLINE {
    if (tile) find_scales(tile - 1);
    transform_and_measure<M>(columns, stride, depth, current, squared_norms);
    if (tile) round_tile(tile - 1);
    float* const finished = current;
    current = previous, previous = finished;
  });
  find_scales(tiles - 1);
  round_tile(tiles - 1);
}

// A tile's magnitude is the sum of its scales, on a logarithmic scale with four levels to the octave.
using Level = unsigned short;
constexpr int kLevels = 1024, kNotFinite = 1020;

template <Mode M>
void read_rounded_patch(const Conv& conv, const Tiling& grid, const Patch& patch, float* scratch, const RoundedDomain& to, Level* levels) {
  constexpr int kUsed = used_positions(M);
  const Index vectors = ceil_div(conv.input.total_channels(), kLanes);
  auto round = vectors == 2 ? round_patch<M, 2> : vectors == 4 ? round_patch<M, 4> : round_patch<M, 0>;
  if constexpr (M == Mode::kSame) round = vectors == 6 ? round_patch<M, 6> : vectors == 8 ? round_patch<M, 8> : round;
  round(conv, grid, patch, scratch, to);
  const Index tiles = patch.tiles();
  for (Index first = 0; first < tiles; first += kLanes) {
    const Vec magnitudes = sum_lanes<kLanes>([&](int i) LAMBDA_INLINE {
      Vec sum{};
      UNROLL for (int p = 0; p < kUsed; p += kLanes) sum += load(to.scales + minimum(first + i, tiles - 1) * kScalesPerTile + p);
      return sum;
    });
    for (Index i = 0; i < minimum(kLanes, tiles - first); ++i) levels[first + i] = (((IntVec)magnitudes)[i] >> 21) % kLevels;
  }
}

template <Mode M>
void prefetch_input(const Conv& conv, const Tiling& grid, const Patch& patch, PrefetchQueue& prefetch) {
  constexpr int kShift = M == Mode::kUp || M == Mode::kDownTransposed;
  const Images& x = conv.input;
  const Index left = patch.x >> kShift, right = minimum(patch.x + 4 * patch.columns, grid.w) >> kShift;
  const Index top = maximum(patch.y - 1, 0) >> kShift, bottom = minimum(patch.y + 4 * patch.rows, grid.h - 1) >> kShift;
  for (Index y = top; y <= bottom; ++y) {
    for (int part = 0; part < 2; ++part) {
      const Index channels = x.channels[part];
      prefetch.add(x.part[part] + ((patch.n * x.h + y) * x.w + left) * channels, (right - left) * channels);
    }
  }
}

}  // namespace fastdiff::ISA
