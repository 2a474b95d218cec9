// The 1×1 convolution: a matrix product that reads its one or two inputs without concatenating them.
#pragma once

#include "int16.h"
#include "memory.h"

namespace fastdiff::ISA {

// Copy `count` floats, and zeros up to the end of the last vector.
INLINE void copy_padded(const float* in, Index count, float* out) {
  Index c = 0;
  for (; c + kLanes <= count; c += kLanes) {
    store(out + c, load(in + c));
    asm("");  // or it becomes a call of memcpy
  }
  if (c < count) store(out + c, load(in + c, count - c));
}

class Pointwise {
 public:
  static constexpr Index kRows = 48;  // a whole number of register tiles, whose inputs stay in the nearest caches
  static constexpr Index kFewOutputs = 8;  // these do not amortise rounding the inputs, and stay in float32

  Pointwise(const Images& x, const Weights& weights, Index outputs, int threads)
      : x_(x),
        weights_{weights.exact, outputs > kFewOutputs ? weights.rounded : nullptr},
        inputs_(x.total_channels()),
        outputs_(outputs),
        width_(round_up(outputs, kLanes)),
        depth_(round_up(inputs_, kLanes)),
        thread_floats_(weights_.rounded ? pad_to_odd_lines((kRows + 1) * depth_ + kRows * row_stride(depth_ / 2) + kRows) : 0),
        panels_(weights_.rounded ? 0 : sizeof(float) * inputs_ * width_),
        work_(sizeof(float) * threads * thread_floats_) {}

  // Every thread calls this first.
  void prepare() const {
    if (weights_.rounded || !inputs_) return;
#pragma omp for
    for (Index k = 0; k < inputs_; ++k) {
      for (Index c = 0; c < outputs_; c += kLanes) {
        store(panels_.as() + packed_offset(k, c, inputs_, width_), load(weights_.exact + k * outputs_ + c, outputs_ - c));
      }
    }
  }

  void prefetch_inputs(Index first, Index rows, PrefetchQueue& prefetch) const {
    for (int part = 0; part < 2; ++part) prefetch.add(x_.part[part] + first * x_.channels[part], rows * x_.channels[part]);
  }

  // Up to kRows pixels from `first`, into rows of whole vectors.
  void run(Index first, Index rows, float* out, PrefetchQueue& next) const {
    PrefetchQueue none;
    if (weights_.rounded) {
      const RoundedRows in = round(first, rows);
      return multiply_rounded({in.pairs, in.row, in.scales, 1}, rows, {inputs_, outputs_}, weights_.rounded, out, width_, false, next);
    }
    for (Index left = 0; left < width_; left += kPanel) {
      const Index columns = minimum(kPanel, width_ - left);
      for (Index part = 0, base = 0; part < 2 && x_.channels[part]; base += x_.channels[part++]) {
        const Index depth = x_.channels[part];
        multiply_panel({x_.part[part] + first * depth, depth, 1, panels_.as() + packed_offset(base, left, inputs_, width_),
                        columns, out + left, width_, depth, part > 0},
                       rows, columns, next, none);
      }
    }
  }

 private:
  // Round `rows` pixels from `first`, at least kLanes. Each part has whole vectors, and the first an even number
  // of them unless it is the only one. Vectors is as for ExactRows, for both parts.
  template <int Vectors>
  static void round_pixels(const Images x, Index first, Index rows, const RoundedRows& to) {
    const auto for_each_block = [&](auto visit) LAMBDA_INLINE {
      for (Index start = 0; start < rows; start += kLanes) visit(minimum(start, rows - kLanes));
    };
    const auto get_rows = [&](int part, Index top) LAMBDA_INLINE {
      const Index channels = Vectors ? Vectors * kLanes : x.channels[part];
      return ExactRows<Vectors>{x.part[part] + (first + top) * channels, channels, channels};
    };
    float gains[kRows];
    for_each_block([&](Index top) LAMBDA_INLINE {
      const Vec scales = compute_scales(get_rows(0, top).measure() + (x.channels[1] ? get_rows(1, top).measure() : Vec{}));
      store(to.scales + top, scales);
      store(gains + top, 1.f / scales);
    });
    for_each_block([&](Index top) LAMBDA_INLINE {
      float* const out = to.pairs + top * to.row;
      get_rows(0, top).template round<kLanes>(gains + top, out, to.row);
      if (x.channels[1]) get_rows(1, top).template round<kLanes>(gains + top, out + x.channels[0] / 2, to.row);
    });
  }

  RoundedRows round(Index first, Index rows) const {
    float *const joined = work_.as() + thread_index() * thread_floats_, *const pairs = joined + (kRows + 1) * depth_;
    const RoundedRows rounded{pairs, row_stride(depth_ / 2), pairs + kRows * row_stride(depth_ / 2)};
    Images x = x_;
    if (rows < kLanes || x.channels[1] % kLanes || x.channels[0] % (x.channels[1] ? 2 * kLanes : kLanes)) {
      for (Index i = 0; i < maximum(rows, kLanes); ++i) {
        const Index pixel = first + minimum(i, rows - 1);
        store(joined + (i + 1) * depth_ - kLanes, Vec{});
        copy_padded(x.part[0] + pixel * x.channels[0], x.channels[0], joined + i * depth_);
        copy_padded(x.part[1] + pixel * x.channels[1], x.channels[1], joined + i * depth_ + x.channels[0]);
      }
      x = {{joined, joined}, {depth_, 0}, 1, 1, 1}, first = 0, rows = maximum(rows, kLanes);
    }
    const Index vectors = x.channels[1] == x.channels[0] || !x.channels[1] ? x.channels[0] / kLanes : 0;
    (vectors == 2 ? round_pixels<2> : vectors == 4 ? round_pixels<4> : round_pixels<0>)(x, first, rows, rounded);
    return rounded;
  }

  const Images& x_;
  const Weights weights_;
  const Index inputs_, outputs_, width_, depth_, thread_floats_;
  const Buffer panels_, work_;
};

inline void pointwise(const Images& x, const Weights& weights, Index outputs, float* output, int threads) {
  constexpr Index kRows = Pointwise::kRows;
  const Index width = round_up(outputs, kLanes), pixels = x.n * x.h * x.w;
  const bool streaming = should_stream(pixels, outputs), direct = width == outputs && !streaming;
  const Pointwise product(x, weights, outputs, threads);
  const Buffer work(sizeof(float) * threads * kRows * width);
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WorkerScope scope;
    product.prepare();
    float* const sums = work.as() + thread_index() * kRows * width;
    PrefetchQueue next;
#pragma omp for schedule(guided) nowait
    for (Index first = 0; first < pixels; first += kRows) {
      const Index rows = minimum(kRows, pixels - first);
      next.clear();
      product.prefetch_inputs(first + rows, minimum(kRows, pixels - first - rows), next);
      product.run(first, rows, direct ? output + first * outputs : sums, next);
      for (Index row = 0; row < rows && !direct; ++row) {
        for (Index c = 0; c < outputs; c += kLanes) {
          float* out = output + (first + row) * outputs + c;
          const Vec value = load(sums + row * width + c);
          streaming ? stream(out, value) : store(out, value, outputs - c);
        }
      }
    }
  }
}

// xᵀ·dy. Each thread sums its own pixels.
inline void pointwise_weight_gradient(const Images& x, const float* dy, Index outputs, float* gradient, int threads) {
  constexpr Index kRows = 96;
  const Index inputs = x.total_channels(), row = row_stride(outputs), pixels = x.n * x.h * x.w;
  const Index shard_count = minimum(threads, ceil_div(pixels, maximum(kRows, inputs))), thread_floats = (inputs + kRows) * row;
  const Buffer work(sizeof(float) * shard_count * thread_floats);
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WorkerScope scope;
#pragma omp for
    for (Index shard = 0; shard < shard_count; ++shard) {
      float *const sums = work.as() + shard * thread_floats, *const padded = sums + inputs * row;
      const Index begin = pixels * shard / shard_count, end = pixels * (shard + 1) / shard_count;
      for (Index first = begin; first < end; first += kRows) {
        const Index count = minimum(kRows, end - first);
        for (Index i = 0; i < count; ++i) copy_padded(dy + (first + i) * outputs, outputs, padded + i * row);
        for (Index part = 0, base = 0; part < 2 && x.channels[part]; base += x.channels[part++]) {
          const Index channels = x.channels[part];
          multiply({x.part[part] + first * channels, 1, channels, padded, row, sums + base * row, row, count, first > begin},
                   channels, outputs);
        }
      }
    }
#pragma omp for nowait
    for (Index k = 0; k < inputs; ++k) {
      for (Index c = 0; c < outputs; c += kLanes) {
        Vec sum{};
        for (Index shard = 0; shard < shard_count; ++shard) sum += load(work.as() + shard * thread_floats + k * row + c);
        store(gradient + k * outputs + c, sum, outputs - c);
      }
    }
  }
}

}  // namespace fastdiff::ISA
