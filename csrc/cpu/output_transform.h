// From the Winograd domain to an image, fused with the bias, the residual and the channel sums.
#pragma once

#include "norm.h"
#include "tiling.h"
#include "winograd.h"

namespace fastdiff::ISA {

// Finish channels [first, end) of a patch. `from` starts at channel `first`; `partial` has rows of `width`.
template <Mode M, bool Sums>
void write_patch(const Conv& conv, const Epilogue& epilogue, const Patch& patch, const Domain& from, Index first,
                 Index end, bool streaming, float* partial, Index width) {
  constexpr int kSide = OutputRegion<M>::kTileSide;
  const OutputRegion<M> region(conv, patch);
  const Index channels = conv.out_channels, line = region.width * channels, position = from.position;
  const float *const biases = epilogue.bias ? epilogue.bias + patch.n * epilogue.bias_stride : nullptr, *const residual = epilogue.residual;
  float* const output = epilogue.output;
  for (Index tile = 0, tiles = patch.tiles(), y = 0, x = 0; tile < tiles; ++tile, x += kSide) {
    if (x >= region.columns) x = 0, y += kSide;
    const Index rows = region.rows - y, columns = region.columns - x;
    const float* const products = from.at(0, tile) - first;
    for (Index c = first; c < end; c += kLanes) {
      const Vec bias = biases ? load(biases + c, end - c) : Vec{};
      Vec pivot{}, sum{}, squares{};
      if (Sums && tile) {
        pivot = load(partial + kPivot * width + c);
        sum = load(partial + kSum * width + c);
        squares = load(partial + kSquares * width + c);
      }
      const auto finish = [&](Index lanes, Index tile_rows, Index tile_columns, bool adds, bool streams) LAMBDA_INLINE {
        Index at = (region.first_pixel + x) * channels + y * line + c;
        // Pixels come column by column, and each is stored at once: sixteen would not fit in AVX2's registers.
        const auto put = [&](int i, int j, Vec value) LAMBDA_INLINE {
          asm("" : "+r"(at));
          if (i < tile_rows && j < tile_columns) {
            if (adds) value += load(residual + at, lanes);
            streams ? stream(output + at, value) : store(output + at, value, lanes);
            if (!i && !j && !tile) pivot = value;
            sum += value - pivot;
            squares += (value - pivot) * (value - pivot);
          }
          at += i < kSide - 1 ? line : channels - (kSide - 1) * line;
        };
        Vec quads[2] = {};
        from_positions<M, OutputRule>(products + c, position, [&](int i, int j, Vec value) LAMBDA_INLINE {
          if (M == Mode::kUpTransposed) value = quads[i / 2] = i % 2 || j % 2 ? quads[i / 2] + value : value;
          if (kSide == 4 || (i % 2 && j % 2)) put(i * kSide / 4, j * kSide / 4, value);
        }, bias);
      };
      const bool interior = rows >= kSide && columns >= kSide;
      // A network's last layer has very few channels, and a store of a variable number of lanes is slow.
      const bool is_head = M == Mode::kSame && !Sums && interior && !residual;
      if (is_head && end - c == 2) {
        finish(2, kSide, kSide, false, false);
      } else if (is_head && end - c == 4) {
        finish(4, kSide, kSide, false, false);
      } else if (end - c < kLanes || !interior) {
        finish(end - c, rows, columns, residual, false);
      } else if (kStreams && streaming) {
        finish(kLanes, kSide, kSide, residual, true);
      } else {
        residual ? finish(kLanes, kSide, kSide, true, false) : finish(kLanes, kSide, kSide, false, false);
      }
      if (!Sums) continue;
      store(partial + kPivot * width + c, pivot);
      store(partial + kSum * width + c, sum);
      store(partial + kSquares * width + c, squares);
    }
  }
}

}  // namespace fastdiff::ISA
