// The gradient of a 3×3 convolution's weights, through the same transforms:
//   dg = Gᵀ[Σ over tiles of (Bᵀ d B) ⊙ (A dy Aᵀ)]G.
#pragma once

#include "input_transform.h"

namespace fastdiff::ISA {

template <Mode M>
void read_output_gradient(const Conv& conv, const float* gradient, const Patch& patch, const Domain& to) {
  constexpr int kSide = OutputRegion<M>::kTileSide;
  const OutputRegion<M> region(conv, patch);
  const Index channels = conv.out_channels, line = region.width * channels, position = to.position;
  for (Index tile = 0; tile < patch.tiles(); ++tile) {
    const Index y = tile / patch.columns * kSide, x = tile % patch.columns * kSide;
    const Index rows = region.rows - y, columns = region.columns - x;
    for (Index c = 0; c < channels; c += kLanes) {
      const float* in = gradient + (region.first_pixel + x) * channels + y * line + c;
      const auto move = [&](Index lanes, Index tile_rows, Index tile_columns) LAMBDA_INLINE {
        const auto read = [&](int i, int j) LAMBDA_INLINE {
          if (M == Mode::kDown) {
            if (i % 2 == 0 || j % 2 == 0) return Vec{};
            i /= 2, j /= 2;
          }
          return i < tile_rows && j < tile_columns ? load(in + i * line + j * channels, lanes) : Vec{};
        };
        to_positions<M, OutputGradientRule>(read, to.at(0, tile) + c, position);
      };
      const bool full = channels - c >= kLanes && rows >= kSide && columns >= kSide;
      full ? move(kLanes, kSide, kSide) : move(channels - c, rows, columns);
    }
  }
}

template <Mode M>
void weight_gradient(const Conv& conv, const float* output_gradient, float* gradient, int threads) {
  constexpr int kUsed = used_positions(M);
  const Tiling grid(conv);
  const Index inputs = conv.input.total_channels(), outputs = conv.out_channels;
  const Index width = round_up(outputs, kLanes), in_row = row_stride(inputs), out_row = row_stride(outputs);

  // Each shard sums its own tiles. While the sums are small, every thread has a private shard;
  // otherwise all threads work on one shard, split by patches and then by positions.
  // Either way, a block has enough tiles to amortise loading and storing the sums.
  const bool per_thread_sums = inputs * width <= 256 * 256 && grid.count >= threads * ceil_div(inputs * width, 128 * 64);
  const Index shard_count = per_thread_sums ? threads : 1, block_tiles = per_thread_sums ? 64 : 128;
  const Index block = minimum(ceil_div(grid.count, shard_count), block_tiles / (grid.rows * grid.columns));
  const Index capacity = block * grid.rows * grid.columns;
  const Index in_position = pad_to_odd_lines(capacity * in_row), out_position = pad_to_odd_lines(capacity * out_row);
  const Index sum_position = pad_to_odd_lines(inputs * width), thread_floats = kUsed * (in_position + out_position + sum_position);
  const Buffer work(sizeof(float) * shard_count * thread_floats), scratch(sizeof(float) * threads * scratch_floats(inputs));

  const auto sum_tiles = [&](Index shard, auto for_each) {
    const Domain sums{work.as() + shard * thread_floats, width, sum_position};
    const Domain in{sums.at(kUsed), in_row, in_position}, out{in.at(kUsed), out_row, out_position};
    const Index begin = grid.count * shard / shard_count, limit = grid.count * (shard + 1) / shard_count;
    for (Index first = begin; first < limit; first += block) {
      const Index end = minimum(first + block, limit), tiles = grid.count_tiles(first, end);
      for_each(end - first, [&](Index i) {
        const Index tile = grid.count_tiles(first, first + i);
        read_patch<M>(conv, grid, grid[first + i], scratch.as() + thread_index() * scratch_floats(inputs), in.from_tile(tile));
        read_output_gradient<M>(conv, output_gradient, grid[first + i], out.from_tile(tile));
      });
      for_each(kUsed, [&](Index p) {
        PrefetchQueue next, none;
        next.add(in.at(p + 1), tiles * in_row);
        next.add(out.at(p + 1), tiles * out_row);
        next.add(sums.at(p + 1), inputs * width);
        for (Index c = 0; c < width; c += kPanel) {
          multiply_panel({in.at(p), 1, in_row, out.at(p) + c, out_row, sums.at(p) + c, width, tiles, first > begin},
                         inputs, minimum(kPanel, width - c), next, none);
        }
      });
    }
  };

#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const WorkerScope scope;
    const auto run_serially = [](Index count, auto job) {
      for (Index i = 0; i < count; ++i) job(i);
    };
    const auto run_in_parallel = [](Index count, auto job) {
#pragma omp for
      for (Index i = 0; i < count; ++i) job(i);
    };
    if (per_thread_sums) {
      run_in_parallel(shard_count, [&](Index shard) { sum_tiles(shard, run_serially); });
    } else {
      sum_tiles(0, run_in_parallel);
    }
    run_in_parallel(inputs, [&](Index k) {
      for (Index shard = 0; shard < shard_count; ++shard) {
        for (Index c = 0; c < outputs; c += kLanes) {
          from_positions<M, WeightGradientRule>(
              work.as() + shard * thread_floats + k * width + c, sum_position, [&](int i, int j, Vec value) LAMBDA_INLINE {
                float* out = gradient + ((3 * i + j) * inputs + k) * outputs + c;
                store(out, shard ? value + load(out, outputs - c) : value, outputs - c);
              });
        }
      }
    });
  }
}

inline void conv_weight_gradient(const Conv& conv, const float* output_gradient, float* gradient, int threads) {
  if (conv.mode == Mode::kUp) return weight_gradient<Mode::kUp>(conv, output_gradient, gradient, threads);
  if (conv.mode == Mode::kDown) return weight_gradient<Mode::kDown>(conv, output_gradient, gradient, threads);
  weight_gradient<Mode::kSame>(conv, output_gradient, gradient, threads);
}

}  // namespace fastdiff::ISA
