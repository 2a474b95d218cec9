// The division of an image into patches of 4×4 tiles, and the layout of their Winograd transforms.
#pragma once

#include "simd.h"

namespace fastdiff::ISA {

// A patch is at most 6×8 tiles. With its halo, each pixel is then activated 1.15 times, not 2.25.
// A deep layer has few tiles to distribute, so its patches are smaller.
constexpr Index kPatchRows = 6, kPatchColumns = 8, kDeepPatchSide = 4, kDeep = 128;

struct Patch {
  Index n, y, x;        // the sample, and the first pixel on the grid
  Index rows, columns;  // in tiles
  Index tiles() const { return rows * columns; }
};

struct Tiling {
  Index h, w, tile_rows, tile_columns, rows, columns, down, across, count;

  explicit Tiling(const Conv& conv)
      : h(conv.grid(conv.input.h)),
        w(conv.grid(conv.input.w)),
        tile_rows(ceil_div(h, 4)),
        tile_columns(ceil_div(w, 4)),
        rows(split_evenly(tile_rows, conv.out_channels > kDeep ? kDeepPatchSide : kPatchRows)),
        columns(ceil_div(tile_columns, ceil_div(tile_columns, conv.out_channels > kDeep ? kDeepPatchSide : kPatchColumns))),
        down(ceil_div(tile_rows, rows)),
        across(ceil_div(tile_columns, columns)),
        count(conv.input.n * down * across) {}

  // Two threads cannot share three rows of patches fairly, so several are made an even number.
  static Index split_evenly(Index tiles, Index limit) {
    return tiles <= limit ? tiles : ceil_div(tiles, round_up(ceil_div(tiles, limit), 2));
  }

  Patch operator[](Index i) const {
    const Index row = i / across % down * rows, column = i % across * columns;
    return {i / (down * across), 4 * row, 4 * column, minimum(rows, tile_rows - row), minimum(columns, tile_columns - column)};
  }

  Index count_tiles(Index first, Index end) const {
    Index tiles = 0;
    for (Index i = first; i < end; ++i) tiles += (*this)[i].tiles();
    return tiles;
  }
};

// One (tiles, channels) matrix for each position.
struct Domain {
  float* data;
  Index row, position;  // strides

  float* at(Index position_index, Index tile = 0) const { return data + position_index * position + tile * row; }
  Domain from_tile(Index tile) const { return {at(0, tile), row, position}; }
};

// The same in 16 bits, with a scale for each tile and position.
constexpr Index kScalesPerTile = 48;
struct RoundedDomain {
  Domain pairs;
  float* scales;

  RoundedDomain from_tile(Index tile) const { return {pairs.from_tile(tile), scales + tile * kScalesPerTile}; }
};

INLINE Index rounded_row_stride(Index channels) { return row_stride(round_up(channels, kLanes) / 2); }

// A patch's region of the output, which for the shrinking modes has half the grid's resolution.
template <Mode M>
struct OutputRegion {
  static constexpr int kTileSide = M == Mode::kDown || M == Mode::kUpTransposed ? 2 : 4;
  Index rows, columns, first_pixel, width;

  OutputRegion(const Conv& conv, const Patch& patch) : width(conv.output(conv.input.w)) {
    const Index height = conv.output(conv.input.h), y = patch.y / 4 * kTileSide, x = patch.x / 4 * kTileSide;
    rows = minimum(patch.rows * kTileSide, height - y);
    columns = minimum(patch.columns * kTileSide, width - x);
    first_pixel = (patch.n * height + y) * width + x;
  }
};

}  // namespace fastdiff::ISA
