// Muon's update. `reference.muon_step` is its specification.
#pragma once

#include "gemm.h"
#include "memory.h"

namespace fastdiff::ISA {

inline void muon_update(const MuonMatrix& matrix, const MuonSettings& settings) {
  constexpr Index kRows = 96;  // of the update, that stay in the cache for all panels
  const Index rows = matrix.rows, size = matrix.columns, row = row_stride(size), square = size * row;
  const Buffer work(sizeof(float) * ((rows + kRows) * row + 4 * square));
  float *const update = work.as(), *const mixed = update + rows * row;
  float *const gram = mixed + kRows * row, *const factor = gram + square, *q = factor + square, *scratch = q + square;
  const auto for_each_vector = [&](Index count, auto visit) LAMBDA_INLINE {
    for (Index i = 0; i < count; ++i) {
      for (Index c = 0; c < size; c += kLanes) visit(i * size + c, i * row + c, size - c);
    }
  };
  const auto times = [&](const float* a, const float* b, float* c, Index count) {
    multiply({a, row, 1, b, row, c, row, size, false}, count, size);
  };

  for (Index top = 0; top < rows; top += kRows) {
    float* const part = update + top * row;
    for_each_vector(minimum(kRows, rows - top), [&](Index at, Index padded, Index lanes) LAMBDA_INLINE {
      const Vec gradient = load(matrix.gradient + top * size + at, lanes), old = load(matrix.momentum + top * size + at, lanes);
      const Vec momentum = gradient + settings.momentum * (old - gradient);
      store(matrix.momentum + top * size + at, momentum, lanes);
      store(part + padded, gradient + settings.momentum * (momentum - gradient));
    });
    multiply({part, 1, row, part, row, gram, row, minimum(kRows, rows - top), top > 0}, size, size);
  }

  float trace = 1e-30f;
  for (Index i = 0; i < size; ++i) trace += gram[i * row + i];
  for_each_vector(size, [&](Index, Index at, Index) LAMBDA_INLINE {
    store(gram + at, load(gram + at) / trace);
    store(q + at, Vec{});
  });
  for (Index i = 0; i < size; ++i) q[i * row + i] = 1 / __builtin_sqrtf(trace);
  for (int remaining = 4; remaining >= 0; --remaining) {
    times(gram, gram, factor, size);
    for_each_vector(size, [&](Index, Index at, Index) LAMBDA_INLINE {
      store(factor + at, 2.0315f * load(factor + at) - 4.7750f * load(gram + at));
    });
    for (Index i = 0; i < size; ++i) factor[i * row + i] += 3.4445f;
    times(q, factor, scratch, size);
    float* const old = q;
    q = scratch, scratch = old;
    if (!remaining) break;
    times(factor, gram, scratch, size);
    times(scratch, factor, gram, size);
  }

  const float retention = 1 - settings.decay * settings.rate, rate = settings.rate;
  for (Index top = 0; top < rows; top += kRows) {
    float* const weight = matrix.weight + top * size;
    times(update + top * row, q, mixed, minimum(kRows, rows - top));
    for_each_vector(minimum(kRows, rows - top), [&](Index at, Index padded, Index lanes) LAMBDA_INLINE {
      store(weight + at, retention * load(weight + at, lanes) - rate * load(mixed + padded), lanes);
    });
  }
}

inline void muon_step(const MuonMatrix* matrices, Index count, const MuonSettings& settings, int threads) {
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WorkerScope scope;
#pragma omp for schedule(dynamic) nowait
    for (Index i = 0; i < count; ++i) muon_update(matrices[i], settings);
  }
}

}  // namespace fastdiff::ISA
