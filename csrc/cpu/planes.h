// Between planes, (n, channels, h·patch, w·patch), and an image whose channels hold each patch×patch square.
#pragma once

#include "simd.h"

namespace fastdiff::ISA {

// move(index in the image, index in the planes), for every value.
template <class Move>
INLINE void for_each_plane_value(const Planes& shape, int threads, Move move) {
  const Index patch = shape.patch, width = shape.w, depth = shape.channels * patch * patch;
#pragma omp parallel for num_threads(threads)
  for (Index row = 0; row < shape.n * shape.h; ++row) {
    for (Index c = 0; c < depth; ++c) {
      const Index plane = row / shape.h * shape.channels + c / (patch * patch);
      const Index line = (plane * shape.h + row % shape.h) * patch + c / patch % patch;
      Index pixel = row * width * depth + c, planar = line * width * patch + c % patch;
      _Pragma("GCC unroll 4") for (Index x = 0; x < width; ++x, pixel += depth, planar += patch) move(pixel, planar);
    }
  }
}

inline void from_planes(const Planes& shape, const float* planes, float* image, int threads) {
  for_each_plane_value(shape, threads, [=](Index pixel, Index planar) { image[pixel] = planes[planar]; });
}

inline void to_planes(const Planes& shape, const float* image, float* planes, int threads) {
  for_each_plane_value(shape, threads, [=](Index pixel, Index planar) { planes[planar] = image[pixel]; });
}

}  // namespace fastdiff::ISA
