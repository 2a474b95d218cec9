// The 3×3 convolution, and the gradient of its input.
//
// In float32, weights are transformed on every call. The transform is four times their size, so reading a stored
// copy from memory would take as long as making it in the cache.
#pragma once

#include "input_transform.h"
#include "job_queue.h"
#include "output_transform.h"
#include "pointwise.h"
#include "weights.h"

namespace fastdiff::ISA {

template <Mode M>
class Convolution {
 public:
  Convolution(const Conv& conv, const Weights& weights, const Epilogue& epilogue, int threads)
      : conv_(conv),
        weights_(weights),
        epilogue_(epilogue),
        threads_(threads),
        grid_(conv),
        inputs_(conv.input.total_channels()),
        width_(round_up(conv.out_channels, kLanes)),
        has_shortcut_(epilogue.shortcut.total_channels()),
        streaming_(!has_shortcut_ &&
                   should_stream(conv.input.n * conv.output(conv.input.h) * conv.output(conv.input.w), conv.out_channels)),
        shortcut_(epilogue.shortcut, epilogue.shortcut_weights, conv.out_channels, threads),
        partials_(epilogue.sums ? sizeof(float) * grid_.count * kPartialRows * width_ : 0),
        pending_(sizeof(Index) * grid_.count),
        levels_(weights.rounded ? sizeof(Level) * grid_.count * grid_.rows * grid_.columns : 0) {}

  void run(Split split) const {
    const Index tiles = conv_.input.n * grid_.tile_rows * grid_.tile_columns, pairs = inputs_ * width_;
    Index* const pending = pending_.as<Index>();
    Index count = grid_.count;
    for (Index i = 0; i < count; ++i) pending[i] = i;
    constexpr bool kIsForward = M != Mode::kUpTransposed && M != Mode::kDownTransposed;  // gradients are float32
    if (kIsForward && weights_.rounded && inputs_ > kFewInputs) {
      // Threads that each took a few tiles would all have to read every weight.
      const bool has_few_tiles = threads_ > 1 && pairs >= 128 * 128 && tiles < kBlockTiles * threads_;
      if constexpr (kIsForward) {
        (split == Split::kAuto ? has_few_tiles : split == Split::kByChannels) ? run_by_positions() : run_by_tiles<true>(count);
      }
      count = list_outliers();
      if (count) run_by_tiles<false>(count);
    } else {
      // Transformed weights that outgrow the cache are not worth writing out for a few tiles.
      const bool has_few_tiles = tiles <= (pairs >= 512 * 512 ? 64 : pairs >= 128 * 128 ? 32 : 0);
      (split == Split::kAuto ? has_few_tiles : split == Split::kByChannels) ? run_by_channels() : run_by_tiles<false>(count);
    }
    if (epilogue_.sums) join_sums();
  }

 private:
  static constexpr int kUsed = used_positions(M);
  static constexpr Index kFewInputs = 8;  // with so few channels, rounding costs more than it saves
  // Enough tiles to amortise fetching a panel of weights: 16 are up to 15% slower, and 96 no faster.
  static constexpr Index kBlockTiles = 48;
  // A piece of transformed weights (288 KiB) and the sums of its tiles (576 KiB) fit a 1 MiB cache.
  static constexpr Index kSharedTiles = 64, kPieceDepth = 32, kPieceWidth = 64;

  // Patches per block of about `tiles` tiles, balanced so that the last of `count` patches form no tiny block.
  Index count_block_patches(Index count, Index tiles, Index multiple) const {
    const Index blocks = ceil_div(count, maximum(1, tiles / (grid_.rows * grid_.columns)));
    return ceil_div(count, round_up(blocks, multiple));
  }

  // From input channel k to output channels [first, end), as row `row` of `depth`.
  void transform(Index k, Index first, Index end, Index row, Index depth, float* packed, Index stride) const {
    for (Index c = first; c < end; c += kLanes) {
      transform_weights<M>(weights_.exact, inputs_, conv_.out_channels, k, c,
                           packed + packed_offset(row, c - first, depth, round_up(end - first, kLanes)), stride);
    }
  }

  // It goes to the output, where it is still cached when it is read as the residual.
  void write_shortcut(const Patch& patch, PrefetchQueue& prefetch) const {
    const OutputRegion<M> region(conv_, patch);
    for (Index y = 0; y < region.rows && has_shortcut_; ++y) {
      const Index pixel = region.first_pixel + y * region.width;
      shortcut_.run(pixel, region.columns, epilogue_.output + pixel * width_, prefetch);
    }
  }

  void write(Index i, const Domain& from, Index first, Index end) const {
    float* const partial = epilogue_.sums ? partials_.as() + i * kPartialRows * width_ : nullptr;
    (partial ? write_patch<M, true> : write_patch<M, false>)(conv_, epilogue_, grid_[i], from, first, end, streaming_, partial, width_);
  }

  void prefetch_output(const Patch& patch, PrefetchQueue& prefetch) const {
    const OutputRegion<M> region(conv_, patch);
    const Index channels = conv_.out_channels;
    for (Index y = 0; y < region.rows; ++y) {
      const Index pixel = region.first_pixel + y * region.width;
      if (has_shortcut_) shortcut_.prefetch_inputs(pixel, region.columns, prefetch);
      if (epilogue_.residual && !has_shortcut_) prefetch.add(epilogue_.residual + pixel * channels, region.columns * channels);
      if (!streaming_) prefetch.add(epilogue_.output + pixel * channels, region.columns * channels);
    }
  }

  void read_rounded(Index i, float* scratch, const RoundedDomain& to) const {
    read_rounded_patch<M>(conv_, grid_, grid_[i], scratch, to, levels(i));
  }

  Level* levels(Index i) const { return levels_.as<Level>() + i * grid_.rows * grid_.columns; }

  // Rounding errors spread over a tile in proportion to its largest values. So a patch is redone in float32 if it
  // has a tile of 16 times the magnitude of its image's upper quartile, which an empty background does not lower.
  Index list_outliers() const {
    constexpr int kMaxContrast = 16;  // levels
    const Index patches = grid_.down * grid_.across;
    Index count = 0;
    for (Index first = 0; first < grid_.count; first += patches) {
      int histogram[kLevels] = {}, quartile = 0;
      for (Index i = first; i < first + patches; ++i) {
        for (Index tile = 0, tiles = grid_[i].tiles(); tile < tiles; ++tile) ++histogram[levels(i)[tile]];
      }
      for (Index below = (grid_.tile_rows * grid_.tile_columns - 1) * 3 / 4; (below -= histogram[quartile]) >= 0;) ++quartile;
      for (Index i = first; i < first + patches; ++i) {
        Index max_level = 0;
        for (Index tile = 0, tiles = grid_[i].tiles(); tile < tiles; ++tile) max_level = maximum(max_level, levels(i)[tile]);
        if (max_level >= minimum(quartile + kMaxContrast, kNotFinite)) pending_.as<Index>()[count++] = i;
      }
    }
    return count;
  }

  void multiply(const RoundedDomain& in, int p, Index tiles, const Domain& out, PrefetchQueue& low_priority) const {
    const RoundedColumns layout(inputs_, width_);
    multiply_rounded({in.pairs.at(p), in.pairs.row, in.scales + p, kScalesPerTile}, tiles, layout,
                     weights_.rounded + p * layout.floats(), out.at(p), out.row, kUsed * layout.floats() > kCachedFloats, low_priority);
  }

  // The first `count` pending patches.
  template <bool Rounded>
  void run_by_tiles(Index count) const {
    const Index* const pending = pending_.as<Index>();
    const Index block = count_block_patches(count, kBlockTiles, threads_), capacity = block * grid_.rows * grid_.columns;
    const Index in_row = Rounded ? rounded_row_stride(inputs_) : row_stride(inputs_), out_row = row_stride(width_);
    const Index in_position = pad_to_odd_lines(capacity * in_row), out_position = pad_to_odd_lines(capacity * out_row);
    // Each position's products overwrite the inputs of those before, which halves the cache footprint.
    const Index lead = out_position + (kUsed - 1) * maximum(0, out_position - in_position);
    const Index thread_floats = lead + kUsed * in_position + capacity * kScalesPerTile + scratch_floats(inputs_);
    const Index weight_position = Rounded ? 0 : pad_to_odd_lines(inputs_ * width_);
    const Buffer weights(sizeof(float) * kUsed * weight_position), work(sizeof(float) * threads_ * thread_floats);
    const JobQueue blocks(ceil_div(count, block), threads_);
#pragma omp parallel num_threads(threads_)
    {
      [[maybe_unused]] const WorkerScope scope;
      shortcut_.prepare();
      if constexpr (!Rounded) {
#pragma omp for
        for (Index k = 0; k < inputs_; ++k) transform(k, 0, conv_.out_channels, k, inputs_, weights.as(), weight_position);
      }
      const Domain out{work.as() + thread_index() * thread_floats, out_row, out_position}, in{out.data + lead, in_row, in_position};
      const RoundedDomain rounded{in, in.data + kUsed * in_position};
      float* const scratch = rounded.scales + capacity * kScalesPerTile;
      PrefetchQueue high_priority, low_priority;
      blocks.drain([&](Index job) LAMBDA_INLINE {
        const Index first = job * block, end = minimum(first + block, count);
        Index tiles = 0;
        low_priority.clear();
        for (Index i = first; i < end; ++i) {
          const Patch patch = grid_[pending[i]];
          if constexpr (Rounded) {
            read_rounded(i, scratch, rounded.from_tile(tiles));
          } else {
            read_patch<M>(conv_, grid_, patch, scratch, in.from_tile(tiles));
          }
          prefetch_output(patch, low_priority);
          tiles += patch.tiles();
        }
        for (Index i = end; i < minimum(end + block, count); ++i) prefetch_input<M>(conv_, grid_, grid_[pending[i]], low_priority);

        for (int p = 0; p < kUsed; ++p) {
          if constexpr (Rounded) {
            multiply(rounded, p, tiles, out, low_priority);
            continue;
          }
          for (Index c = 0; c < width_; c += kPanel) {
            const Index columns = minimum(kPanel, width_ - c);
            const float* panel = weights.as() + p * weight_position + c * inputs_;
            high_priority.clear();
            high_priority.add(panel + columns * inputs_, columns * inputs_);
            multiply_panel({in.at(p), in.row, 1, panel, columns, out.at(p) + c, out.row, inputs_, false}, tiles, columns,
                           high_priority, low_priority);
          }
        }
        for (Index i = first, tile = 0; i < end; ++i) {
          const Patch patch = grid_[pending[i]];
          write_shortcut(patch, low_priority);
          write(pending[i], out.from_tile(tile), 0, conv_.out_channels);
          tile += patch.tiles();
        }
      });
    }
  }

  // In 16 bits, with all tiles shared. Integer sums are exact, so the bits are those of `run_by_tiles`.
  void run_by_positions() const {
    const Index tiles = grid_.count_tiles(0, grid_.count), panels = ceil_div(width_, kPanel);
    const Index in_row = rounded_row_stride(inputs_), out_row = row_stride(width_);
    const Index in_position = pad_to_odd_lines(tiles * in_row), out_position = pad_to_odd_lines(tiles * out_row);
    const Buffer shared(sizeof(float) * (kUsed * (in_position + out_position) + tiles * kScalesPerTile));
    const Buffer scratch(sizeof(float) * threads_ * scratch_floats(inputs_));
    const Domain in{shared.as(), in_row, in_position}, out{in.at(kUsed), out_row, out_position};
    const RoundedDomain rounded{in, out.at(kUsed)};
#pragma omp parallel num_threads(threads_)
    {
      [[maybe_unused]] const WorkerScope scope;
      PrefetchQueue none;
      shortcut_.prepare();
#pragma omp for nowait
      for (Index i = 0; i < grid_.count; ++i) {
        read_rounded(i, scratch.as() + thread_index() * scratch_floats(inputs_), rounded.from_tile(grid_.count_tiles(0, i)));
      }
#pragma omp for schedule(dynamic)
      for (Index i = 0; i < grid_.count; ++i) write_shortcut(grid_[i], none);
#pragma omp for
      for (int p = 0; p < kUsed; ++p) multiply(rounded, p, tiles, out, none);
#pragma omp for nowait
      for (Index job = 0; job < grid_.count * panels; ++job) {
        const Index i = job / panels, left = job % panels * kPanel;
        write(i, {out.at(0, grid_.count_tiles(0, i)) + left, out_row, out_position}, left, minimum(left + kPanel, conv_.out_channels));
      }
    }
  }

  void run_by_channels() const {
    const Index block = count_block_patches(grid_.count, kSharedTiles, 1), capacity = block * grid_.rows * grid_.columns;
    const Index depth = minimum(inputs_, kPieceDepth);
    const Index slice_width = minimum(kPieceWidth, round_up(ceil_div(width_, threads_), kLanes));
    const Index in_row = row_stride(inputs_), in_position = pad_to_odd_lines(capacity * in_row);
    const Index out_position = pad_to_odd_lines(capacity * slice_width), weight_position = pad_to_odd_lines(depth * slice_width);
    const Index thread_floats = kUsed * (out_position + weight_position) + scratch_floats(inputs_);
    const Buffer shared(sizeof(float) * kUsed * in_position), work(sizeof(float) * threads_ * thread_floats);
    const Domain in{shared.as(), in_row, in_position};
#pragma omp parallel num_threads(threads_)
    {
      [[maybe_unused]] const WorkerScope scope;
      const Domain out{work.as() + thread_index() * thread_floats, slice_width, out_position};
      float *const weights = out.at(kUsed), *const scratch = weights + kUsed * weight_position;
      PrefetchQueue none;
      shortcut_.prepare();
      for (Index first = 0; first < grid_.count; first += block) {
        const Index end = minimum(first + block, grid_.count), tiles = grid_.count_tiles(first, end);
#pragma omp for nowait
        for (Index i = first; i < end; ++i) {
          read_patch<M>(conv_, grid_, grid_[i], scratch, in.from_tile(grid_.count_tiles(first, i)));
        }
#pragma omp for schedule(dynamic)
        for (Index i = first; i < end; ++i) write_shortcut(grid_[i], none);
#pragma omp for
        for (Index left = 0; left < width_; left += slice_width) {
          const Index right = minimum(left + slice_width, conv_.out_channels), width = round_up(right - left, kLanes);
          for (Index top = 0; top < inputs_; top += depth) {
            const Index rows = minimum(depth, inputs_ - top);
            for (Index k = 0; k < rows; ++k) transform(top + k, left, right, k, rows, weights, weight_position);
            for (Index p = 0, fetched = 0; p < kUsed; ++p) {
              // The next weights come from memory, in short runs that the hardware would not prefetch.
              for (; fetched < (p + 1) * 9 * depth / kUsed; ++fetched) {
                const float* run = weights_.exact + (fetched % 9 * inputs_ + top + depth + fetched / 9) * conv_.out_channels;
                for (Index c = left; c < right; c += kLine) __builtin_prefetch(run + c, 0, 2);
              }
              for (Index c = 0; c < width; c += kPanel) {
                const Index columns = minimum(kPanel, width - c);
                multiply_panel({in.at(p) + top, in_row, 1, weights + p * weight_position + c * rows, columns,
                                out.at(p) + c, slice_width, rows, top > 0},
                               tiles, columns, none, none);
              }
            }
          }
          for (Index i = first; i < end; ++i) write(i, out.from_tile(grid_.count_tiles(first, i)), left, right);
        }
      }
    }
  }

  void join_sums() const {
    const Index patches = grid_.down * grid_.across;
    const auto pixels = [&](Index i) {
      const OutputRegion<M> region(conv_, grid_[i]);
      return region.rows * region.columns;
    };
    for (Index n = 0; n < conv_.input.n; ++n) {
      join_partials(partials_.as() + n * patches * kPartialRows * width_, patches, width_, conv_.out_channels, pixels,
                    epilogue_.sums + 2 * n * conv_.out_channels);
    }
  }

  const Conv& conv_;
  const Weights& weights_;
  const Epilogue& epilogue_;
  const int threads_;
  const Tiling grid_;
  const Index inputs_, width_;
  const bool has_shortcut_, streaming_;
  const Pointwise shortcut_;
  const Buffer partials_, pending_, levels_;
};

inline void conv(const Conv& conv, const Weights& weights, const Epilogue& requested, Split split, int threads) {
  Epilogue epilogue = requested;
  if (epilogue.shortcut.total_channels()) {
    epilogue.residual = epilogue.output;
    if (conv.out_channels % kLanes) {  // a patch's products would spill into the next pixel
      const Images& x = requested.shortcut;
      const Buffer residual(sizeof(float) * x.n * x.h * x.w * conv.out_channels);
      pointwise(x, requested.shortcut_weights, conv.out_channels, residual.as(), threads);
      epilogue.residual = residual.as(), epilogue.shortcut = {};
      return ISA::conv(conv, weights, epilogue, split, threads);
    }
  }
  with_mode(conv.mode, [&](auto mode) { Convolution<mode>(conv, weights, epilogue, threads).run(split); });
}

}  // namespace fastdiff::ISA
