// Channel sums, and the gradient of the norm and SiLU.
#pragma once

#include "memory.h"
#include "silu.h"

namespace fastdiff::ISA {

// Sums over a few hundred pixels are taken in float32 about a pivot, their first value, so that a large mean
// cancels before it can cost precision. They are joined in float64, in an order that no thread affects.
enum PartialRow { kPivot, kSum, kSquares, kPartialRows };
constexpr Index kChunkPixels = 256;

// Join one sample's `count` partials, (count, kPartialRows, width), into (channels, 2).
template <class Pixels>
void join_partials(const float* partials, Index count, Index width, Index channels, Pixels pixels, double* sums) {
  std::memset(sums, 0, 2 * channels * sizeof(double));
  for (Index i = 0; i < count; ++i, partials += kPartialRows * width) {
    const double n = pixels(i);
    for (Index c = 0; c < channels; ++c) {
      const double pivot = partials[kPivot * width + c], sum = partials[kSum * width + c];
      sums[2 * c] += sum + n * pivot;
      sums[2 * c + 1] += partials[kSquares * width + c] + pivot * (2 * sum + n * pivot);
    }
  }
}

inline void channel_sums(const Images& x, double* sums, int threads) {
  const Index channels = x.channels[0], width = round_up(channels, kLanes), pixels = x.h * x.w;
  const Index chunks = ceil_div(pixels, kChunkPixels);
  const auto chunk_pixels = [&](Index chunk) { return minimum(kChunkPixels, pixels - chunk * kChunkPixels); };
  const Buffer partials(sizeof(float) * x.n * chunks * kPartialRows * width);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (Index job = 0; job < x.n * chunks; ++job) {
      const float* in = x.part[0] + (job / chunks * pixels + job % chunks * kChunkPixels) * channels;
      float* partial = partials.as() + job * kPartialRows * width;
      const Index count = chunk_pixels(job % chunks);
      for (Index c = 0; c < channels; c += kLanes) {
        const Vec pivot = load(in + c, channels - c);
        Vec sum{}, squares{};
        for (Index i = 0; i < count; ++i) {
          const Vec centred = load(in + i * channels + c, channels - c) - pivot;
          sum += centred;
          squares += centred * centred;
        }
        store(partial + kPivot * width + c, pivot);
        store(partial + kSum * width + c, sum);
        store(partial + kSquares * width + c, squares);
      }
    }
#pragma omp for nowait
    for (Index n = 0; n < x.n; ++n) {
      join_partials(partials.as() + n * chunks * kPartialRows * width, chunks, width, channels, chunk_pixels,
                    sums + 2 * n * channels);
    }
  }
}

// The norm of one sample's vector of channels.
struct Normaliser {
  Vec mean, scale, shift;

  INLINE Normaliser(const float* affine, Index channels, Index c, Index count)
      : mean(load(affine + kMean * channels + c, count)),
        scale(load(affine + kScale * channels + c, count)),
        shift(load(affine + kShift * channels + c, count)) {}

  template <int N>
  INLINE void compute_silu_derivatives(const Vec* centred, Vec* derivatives) const {
    Vec z[N];
    UNROLL for (int i = 0; i < N; ++i) z[i] = centred[i] * scale + shift;
    compute_logistic_divisors<N>(z, derivatives);
    UNROLL for (int i = 0; i < N; ++i) {
      const Vec s = 1.f / derivatives[i];
      derivatives[i] = s + s * z[i] * (1.f - s);
    }
  }
};

// With z the norm's output and x̃ = x − mean, a group of m values has
//   dx = scale·dz − rstd·Σγ·dz/m − x̃·rstd³·Σγ·dz·x̃/m.
// The first pass writes the first term and takes the sums; the second adds the rest.
inline void norm_silu_gradient(const Images& x, const float* affine, Index groups, const float* output_gradient,
                               const NormGradients& gradients, int threads) {
  // Few enough pixels that the lines fetched beside one vector of channels are still cached for the next.
  constexpr Index kPixels = 64;
  const Index channels = x.total_channels(), pixels = x.h * x.w, chunks = ceil_div(pixels, kPixels);
  const Buffer partials(sizeof(float) * x.n * chunks * 2 * channels);
  const Buffer totals(sizeof(double) * x.n * 2 * channels), corrections(sizeof(float) * x.n * 2 * channels);

  // visit(job, sample, first channel, lanes, x, dx, the accumulated dx, their stride, first pixel, pixels)
  const auto for_each_vector = [&](auto visit) {
#pragma omp for
    for (Index job = 0; job < x.n * chunks; ++job) {
      const Index n = job / chunks, start = job % chunks * kPixels, pixel = n * pixels + start;
      for (Index part = 0, base = 0; part < 2; base += x.channels[part++]) {
        const Index stride = x.channels[part];
        for (Index c = 0; c < stride; c += kLanes) {
          const Index at = pixel * stride + c;
          visit(job, n, base + c, stride - c, x.part[part] + at, gradients.part[part] + at,
                gradients.accumulated[part] ? gradients.accumulated[part] + at : nullptr, stride, pixel, minimum(kPixels, pixels - start));
        }
      }
    }
  };

#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WorkerScope scope;
    for_each_vector([&](Index job, Index n, Index c, Index lanes, const float* in, float* dx, const float* accumulated,
                        Index stride, Index pixel, Index count) {
      const Normaliser norm(affine + n * kAffineRows * channels, channels, c, lanes);
      const float* dy = output_gradient + pixel * channels + c;
      Vec sum{}, moment{};
      const auto process_pixels = [&](Index lanes) LAMBDA_INLINE {
        for_each_group<kLanes == 16 ? 4 : 2>(count, [&](Index first, auto n) LAMBDA_INLINE {
          constexpr int kCount = n;
          Vec centred[n], derivatives[n];
          UNROLL for (int i = 0; i < kCount; ++i) centred[i] = load(in + (first + i) * stride, lanes) - norm.mean;
          norm.compute_silu_derivatives<n>(centred, derivatives);
          UNROLL for (int i = 0; i < kCount; ++i) {
            const Vec dz = load(dy + (first + i) * channels, lanes) * derivatives[i];
            sum += dz;
            moment += dz * centred[i];
            const Index at = (first + i) * stride;
            store(dx + at, dz * norm.scale + (accumulated ? load(accumulated + at, lanes) : Vec{}), lanes);
          }
        });
      };
      lanes >= kLanes ? process_pixels(kLanes) : process_pixels(lanes);
      store(partials.as() + 2 * job * channels + c, sum, lanes);
      store(partials.as() + (2 * job + 1) * channels + c, moment, lanes);
    });

#pragma omp for
    for (Index n = 0; n < x.n; ++n) {
      double* total = totals.as<double>() + 2 * n * channels;
      std::memset(total, 0, 2 * channels * sizeof(double));
      for (Index job = n * chunks; job < (n + 1) * chunks; ++job) {
        for (Index c = 0; c < 2 * channels; ++c) total[c] += partials.as()[2 * job * channels + c];
      }
      const float* row = affine + n * kAffineRows * channels;
      float* correction = corrections.as() + 2 * n * channels;
      for (Index group = 0; group < groups; ++group) {
        const Index size = channels / groups, first = group * size;
        const double inverse_std = row[kInverseStd * channels + first];
        double constant = 0, slope = 0;
        for (Index c = first; c < first + size; ++c) {
          constant -= row[kScale * channels + c] * total[c];
          slope -= row[kScale * channels + c] * total[channels + c] * inverse_std * inverse_std;
        }
        for (Index c = first; c < first + size; ++c) {
          correction[c] = constant / (size * pixels);
          correction[channels + c] = slope / (size * pixels);
        }
      }
    }

    if (groups) {
      for_each_vector(
          [&](Index, Index n, Index c, Index lanes, const float* in, float* dx, const float*, Index stride, Index, Index count) {
            const float* correction = corrections.as() + 2 * n * channels + c;
            const Vec mean = load(affine + (n * kAffineRows + kMean) * channels + c, lanes);
            const Vec constant = load(correction, lanes), slope = load(correction + channels, lanes);
            for (Index i = 0; i < count; ++i) {
              const Vec centred = load(in + i * stride, lanes) - mean;
              store(dx + i * stride, load(dx + i * stride, lanes) + constant + slope * centred, lanes);
            }
          });
    }
  }

  for (Index c = 0; c < channels; ++c) {
    double weight = 0, bias = 0;
    for (Index n = 0; n < x.n; ++n) {
      const double* total = totals.as<double>() + 2 * n * channels;
      bias += total[c];
      weight += total[channels + c] * affine[(n * kAffineRows + kInverseStd) * channels + c];
    }
    gradients.weight[c] = weight;
    gradients.bias[c] = bias;
  }
}

}  // namespace fastdiff::ISA
