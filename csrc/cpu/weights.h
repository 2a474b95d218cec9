// Weights in the Winograd domain: made for one call in float32, or rounded to 16 bits to be kept.
#pragma once

#include "int16.h"
#include "memory.h"
#include "winograd.h"

namespace fastdiff::ISA {

// From input channel k to the vector of output channels at c.
template <Mode M>
INLINE void transform_weights(const float* weight, Index inputs, Index outputs, Index k, Index c, float* first, Index stride) {
  const float* in = weight + k * outputs + c;
  to_positions<M, WeightRule>(
      [&](int i, int j) LAMBDA_INLINE { return load(in + (3 * i + j) * inputs * outputs, outputs - c); }, first, stride);
}

// (taps, rows, columns) → (taps, columns, rows), with the taps reversed: the weights of the input's gradient.
inline void transpose_taps(const float* weight, Index taps, Index rows, Index columns, float* transposed, int threads) {
#pragma omp parallel for collapse(2) num_threads(threads) if (taps * rows * columns > kCachedFloats)
  for (Index tap = 0; tap < taps; ++tap) {
    for (Index top = 0; top < rows; top += kLanes) {
      for (Index left = 0; left < columns; left += kLanes) {
        const float* in = weight + (tap * rows + top) * columns + left;
        float* out = transposed + ((taps - 1 - tap) * columns + left) * rows + top;
        const auto move = [&](Index height, Index width) LAMBDA_INLINE {
          Vec block[kLanes];
          UNROLL for (int i = 0; i < kLanes; ++i) block[i] = i < height ? load(in + i * columns, width) : Vec{};
          transpose(block);
          UNROLL for (int i = 0; i < kLanes; ++i) if (i < width) store(out + i * rows, block[i], height);
        };
        rows - top >= kLanes && columns - left >= kLanes ? move(kLanes, kLanes) : move(rows - top, columns - left);
      }
    }
  }
}

inline Index rounded_floats(const Kernel& kernel) {
  return (kernel.pointwise ? 1 : used_positions(kernel.mode)) * RoundedColumns(kernel.inputs, kernel.outputs).floats();
}

inline void round_weights(const Kernel& kernel, const float* weight, float* rounded, int threads) {
  const Index inputs = kernel.inputs, outputs = kernel.outputs, position = pad_to_odd_lines(inputs * kLanes);
  const RoundedColumns layout(inputs, outputs);
  const Buffer work(sizeof(float) * threads * 36 * position);
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WorkerScope scope;
    float* const scratch = work.as() + thread_index() * 36 * position;
#pragma omp for nowait
    for (Index c = 0; c < outputs; c += kLanes) {
      if (kernel.pointwise) {
        layout.round([&](Index k) { return load(weight + k * outputs + c, outputs - c); }, inputs, c, rounded);
        continue;
      }
      with_mode(kernel.mode, [&](auto mode) {
        for (Index k = 0; k < inputs; ++k) transform_weights<mode>(weight, inputs, outputs, k, c, scratch + k * kLanes, position);
      });
      for (int p = 0; p < used_positions(kernel.mode); ++p) {
        layout.round([&](Index k) { return load(scratch + p * position + k * kLanes); }, inputs, c, rounded + p * layout.floats());
      }
    }
  }
}

}  // namespace fastdiff::ISA
