// The kernel. Its instructions come from hopper.cuh, or from the tests' emulation of them.
//
// A program stays on its multiprocessor and takes tile after tile, with three warpgroups:
//
//   0, 1  consumers: each streams 64 outputs' weights, multiplies them by the tile's pixels, and writes the result
//   2     loads 64 channels of the tile and its halo, and normalises them on the way into shared memory
//
// The halo lies in planes of 16 bytes a pixel, with no swizzle. A product reads eight such neighbours at a
// time, from any start, so a tap is only an offset, and the nine taps share one load and one SiLU.
#pragma once

#include <type_traits>

namespace fastdiff::cuda {

constexpr int kThreads = 384;

// A producer's or consumer's position in a ring of buffers. Each buffer has a barrier for "full", and one for "empty".
template <int kSize>
struct Ring {
  unsigned barriers, count = 0;

  DEVICE unsigned slot() const { return count % kSize; }
  DEVICE unsigned full() const { return barriers + 16 * slot(); }
  DEVICE unsigned empty() const { return full() + 8; }
  DEVICE void wait_until_full() const { wait(full(), count / kSize % 2); }
  DEVICE void wait_until_empty() const { wait(empty(), (count / kSize + 1) % 2); }
  DEVICE Ring operator+(int offset) const { return {barriers, count + offset}; }
  DEVICE void init(int producer_count, int consumer_count) {
    for (; count < kSize; ++count) init_barrier(full(), producer_count), init_barrier(empty(), consumer_count);
  }
};

template <int kValue>
using Int = std::integral_constant<int, kValue>;

struct Tile {
  int block;  // its first block of outputs
  int phase, left, top, sample;
  int spatial_index;  // among all samples' tiles
};

template <Type kType, int kRows>
struct Program {
  static constexpr bool kIsFp8 = kType == Type::kFp8;
  static constexpr Type kStorageType = kIsFp8 ? Type::kFp16 : kType;

  // Sizes in bytes. A plane is an odd number of 16-byte units, so that a pixel's planes fall in different banks.
  static constexpr int kPitch = (kColumns + 2) * 16, kPlane = (kRows + 2) * kPitch + 16, kHalo = 8 * kPlane;
  static constexpr int kStaging = kRows * kColumns * kBlock * 2;
  static constexpr int kStep = kBlock * kBlock * (kIsFp8 ? 1 : 2);  // one tap's weights for a block of inputs
  // The rings are the largest powers of two that fit in 227 KiB.
  static constexpr int kHalos = kRows == 8 ? 4 : 2, kSteps = (kRows == 32 ? 32 : 64) * 1024 / kStep;
  static constexpr int kStagingOffset = 2 * kSteps * kStep, kHalosOffset = kStagingOffset + 2 * kStaging;
  static constexpr int kBarriersOffset = kHalosOffset + kHalos * kHalo;
  static constexpr int kSharedBytes = kBarriersOffset + 16 * (kHalos + 2 * kSteps) + 8;

  const FusedConv& conv;
  const unsigned shared;

  DEVICE Ring<kHalos> halo_ring() const { return {shared + kBarriersOffset}; }
  DEVICE Ring<kSteps> weight_ring(int consumer) const {
    return {shared + kBarriersOffset + 16 * (kHalos + consumer * kSteps)};
  }
  DEVICE unsigned stagger_barrier() const { return shared + kSharedBytes - 8; }
  DEVICE unsigned halo(int slot) const { return shared + kHalosOffset + slot * kHalo; }
  DEVICE unsigned weights(int consumer, int slot) const { return shared + (consumer * kSteps + slot) * kStep; }
  DEVICE static int channels(const Source (&parts)[2]) { return parts[0].channels + parts[1].channels; }
  DEVICE int taps() const { return conv.upsampling == 1 ? 9 : 4; }

  DEVICE unsigned groups() const { return conv.output_channels / kBlock / conv.consumer_count; }
  DEVICE unsigned phases() const { return conv.upsampling * conv.upsampling; }
  DEVICE unsigned across() const { return (conv.width + kColumns - 1) / kColumns; }
  DEVICE unsigned down() const { return (conv.height + kRows - 1) / kRows; }
  DEVICE unsigned tiles() const { return conv.sample_count * down() * across() * phases() * groups(); }

  // Tiles that read the same pixels are neighbours in this order, and so run at the same time. The programs
  // are a multiple of phases × groups, so all tiles of one program have the same weights.
  DEVICE Tile get_tile(unsigned index) const {
    const unsigned spatial_index = index / groups(), square = spatial_index / phases(), band = square / across();
    return {int(index % groups() * conv.consumer_count), int(spatial_index % phases()), int(square % across() * kColumns),
            int(band % down() * kRows), int(band / down()), int(spatial_index)};
  }

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    for (unsigned index = blockIdx.x, end = tiles(); index < end; index += conv.program_count) visit(get_tile(index));
  }

  // visit(is_shortcut, block). A shortcut's blocks have one tap each, too little work to hide a load, so they
  // are spread among the others. The weights are packed in this order.
  template <class Visit>
  DEVICE void for_each_block(Visit visit) const {
    const int blocks = channels(conv.inputs) / kBlock, shortcuts = channels(conv.shortcuts) / kBlock;
#pragma unroll 1
    for (int block = 0, shortcut = 0; block < blocks; ++block) {
#pragma unroll 1
      for (; shortcut * blocks < (block + 1) * shortcuts; ++shortcut) visit(std::true_type{}, shortcut);
      visit(std::false_type{}, block);
    }
  }

  // z/2 = x·gain + shift, since silu(z) = z/2 + z/2·tanh(z/2). Each lane of a warp computes two channels of the block.
  DEVICE void load_norm_coefficients(int sample, int block, int thread, float (&gain)[8], float (&shift)[8]) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int channel = block * kBlock + thread % 32 * 2 + k;
      float2 moments{0, 1};
      if (conv.moments) moments = ((const float2*)conv.moments)[sample * channels(conv.inputs) + channel];
      gain[k] = 0.5f * conv.norm_weight[channel] * moments.y;
      shift[k] = 0.5f * conv.norm_bias[channel] - moments.x * gain[k];
    }
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      gain[i] = read_lane(gain[i % 2], thread % 8 * 4 + i / 2), shift[i] = read_lane(shift[i % 2], thread % 8 * 4 + i / 2);
    }
  }

  // Eight channels. In fp8 the result is x and y alone.
  DEVICE static uint4 activate(uint4 values, const float (&gain)[8], const float (&shift)[8]) {
    unsigned pairs[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = unpack<kStorageType>(pairs[i]);
      const float low = x.x * gain[2 * i] + shift[2 * i], high = x.y * gain[2 * i + 1] + shift[2 * i + 1];
      pairs[i] = pack<kType>(low + low * fast_tanh(low), high + high * fast_tanh(high));
    }
    if constexpr (kIsFp8) return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16, 0, 0};
    else return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // A thread takes eight channels of every 16th pixel, and holds them all until a halo buffer is free.
  DEVICE void load_pixels(int thread) const {
    // Its pixels: first those of the tile, then one of the rows above and below, then those of the two sides.
    constexpr int kInner = kRows / 2, kSides = kInner + 1, kAll = kSides + (kRows + 9) / 8;
    const int part = thread % 8, lane = thread / 8;
    const auto row = [&](int i) {
      return i < kInner ? lane / 8 + 2 * i : i < kSides ? lane / 8 * (kRows + 1) - 1 : lane / 2 - 1 + 8 * (i - kSides);
    };
    const auto column = [&](int i) { return i < kSides ? lane % 8 : lane % 2 * (kColumns + 1) - 1; };
    // visit(i, address) for the first `count` of them. Addresses are stepped, since a table would spill.
    const auto for_each_pixel = [&](auto count, auto corner, int row_stride, int stride, auto visit) {
      auto address = corner;
#pragma unroll
      for (int i = 0; i < decltype(count)::value; ++i) {
        if (i == 0 || i == kInner || i == kSides) address = corner + (row(i) * row_stride + column(i) * stride);
        else address += (i < kInner ? 2 : 8) * row_stride;
        visit(i, address);
      }
    };

    auto ring = halo_ring();
    for_each_tile([&](const Tile& tile) {
      unsigned inside = 0;
#pragma unroll
      for (int i = 0; i < kAll; ++i) {
        const unsigned y = tile.top + row(i), x = tile.left + column(i);
        inside |= unsigned(y < unsigned(conv.height) && x < unsigned(conv.width) && row(i) <= kRows) << i;
      }
      const std::int64_t corner = (std::int64_t(tile.sample) * conv.height + tile.top) * conv.width + tile.left;

      for_each_block([&](auto is_shortcut, int block) {
        constexpr bool kIsShortcut = decltype(is_shortcut)::value, kQuantises = kIsFp8 && !kIsShortcut;
        constexpr int kCount = kIsShortcut ? kInner : kAll;
        const auto& parts = kIsShortcut ? conv.shortcuts : conv.inputs;
        const int channel = block * kBlock + 8 * part;
        const bool is_second = block * kBlock >= parts[0].channels;
        const int stride = (is_second ? parts[1].channels : parts[0].channels) / 8;
        const uint4* image = static_cast<const uint4*>(is_second ? parts[1].image : parts[0].image);
        image += corner * stride + (channel - is_second * parts[0].channels) / 8;

        uint4 values[kCount];
        unsigned mask = make_opaque(inside);
        for_each_pixel(Int<kCount>{}, image, conv.width * stride, stride, [&](int i, const uint4* from) {
          values[i] = mask >> i & 1 ? *from : uint4{};
        });
        if (kQuantises || (!kIsShortcut && conv.norm_weight)) {
          float gain[8], shift[8];
          load_norm_coefficients(tile.sample, block, thread, gain, shift);
          mask = make_opaque(inside);
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            const uint4 y = activate(values[i], gain, shift);
            const unsigned keep_mask = -(mask >> i & 1);  // the padding is zero after the SiLU
            values[i] = {y.x & keep_mask, y.y & keep_mask, y.z & keep_mask, y.w & keep_mask};
          }
        }

        ring.wait_until_empty();
        const unsigned plane = halo(ring.slot()) + (kQuantises ? part / 2 * kPlane + part % 2 * 8 : part * kPlane);
        for_each_pixel(Int<kCount>{}, plane + kPitch + 16, kPitch, 16, [&](int i, unsigned to) {
          if (i == kAll - 1 && row(i) > kRows) return;
          if constexpr (kQuantises) shared_at<uint2>(to) = {values[i].x, values[i].y};
          else shared_at<uint4>(to) = values[i];
        });
        fence_async_proxy();
        arrive(ring.full());
        ++ring.count;

        if (!kIsShortcut && !kIsFp8 && conv.activated && tile.block == 0) {
          const int joined = make_opaque(channels(conv.inputs) / 8);
          uint4* activated = static_cast<uint4*>(conv.activated) + corner * joined + channel / 8;
          mask = make_opaque(inside);
          for_each_pixel(Int<kInner>{}, activated, conv.width * joined, joined, [&](int i, uint4* to) {
            if (mask >> i & 1) *to = values[i];
          });
        }
      });
    });
  }

  DEVICE unsigned staging(int consumer, int pixel, int part) const {
    return shared + kStagingOffset + consumer * kStaging + pixel * 128 + (part ^ pixel % 8) * 16;
  }

  // visit(staged, index), for this thread's 16-byte vectors of a consumer's result: in shared memory, and in the image.
  template <class Visit>
  DEVICE void for_each_vector(const Tile& tile, int consumer, int thread, Visit visit) const {
    const int part = thread % 8, x = tile.left + thread / 8 % 8, y = tile.top + thread / 64, upsampling = conv.upsampling;
    const std::int64_t row = (std::int64_t(tile.sample) * conv.height + y) * upsampling + tile.phase / 2;
    const std::int64_t pixel = (row * conv.width + x) * upsampling + tile.phase % 2;
    const std::int64_t first = pixel * (conv.output_channels / 8) + (tile.block + consumer) * (kBlock / 8) + part;
    const int stride = 2 * upsampling * upsampling * conv.width * (conv.output_channels / 8), rows = x < conv.width ? conv.height - y : 0;
    const unsigned staged = staging(consumer, thread / 8, part);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (2 * i < rows) visit(staged + i * 16 * 128, first + i * stride);
    }
  }

  // A thread holds two outputs, eight apart, of two neighbouring pixels in each row: sums[4·row + 2·output + pixel].
  // They replace the residual in the staging buffer, where a pixel's channels lie together.
  DEVICE void run_epilogue(const Tile& tile, int consumer, int thread, const float (&sums)[4 * kRows]) const {
    const int warp = thread / 32, lane = thread % 32;
    const int output = (tile.block + consumer) * kBlock + 16 * warp + lane / 4;
    const int rows = min(kRows, conv.height - tile.top), columns = min(kColumns, conv.width - tile.left);
    const int left_rows = lane % 4 * 2 < columns ? rows : 0, right_rows = lane % 4 * 2 + 1 < columns ? rows : 0;
    float bias[2], scale[2], pivot[2], total[2] = {}, squares[2] = {};
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      bias[k] = conv.bias[tile.sample * conv.bias_stride + output + 8 * k];
      scale[k] = kIsFp8 ? conv.weight_scale[output + 8 * k] : 1;
    }
    wait_for_copies();
    sync_warpgroup(consumer);

    const unsigned first = staging(consumer, lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      unsigned pairs[4] = {};
      if (conv.residual) load_transposed(pairs, first + row * kColumns * 128);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = i % 2, y = row + i / 2;
        const float2 added = unpack<kStorageType>(pairs[i]);
        pairs[i] = pack<kStorageType>(sums[4 * y + 2 * k] * scale[k] + bias[k] + added.x,
                               sums[4 * y + 2 * k + 1] * scale[k] + bias[k] + added.y);
        // Squares are taken about the tile's first value, so that a large mean costs float32 no digits.
        const float2 rounded = unpack<kStorageType>(pairs[i]);
        if (y == 0) pivot[k] = read_lane(rounded.x, lane / 4 * 4);
        const float left = y < left_rows ? rounded.x - pivot[k] : 0, right = y < right_rows ? rounded.y - pivot[k] : 0;
        total[k] += left + right;
        squares[k] += left * left, squares[k] += right * right;
      }
      store_transposed(first + row * kColumns * 128, pairs);
    }
    sync_warpgroup(consumer);
    for_each_vector(tile, consumer, thread, [&](unsigned staged, std::int64_t index) {
      static_cast<uint4*>(conv.result)[index] = shared_at<uint4>(staged);
    });

#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int other = 1; other < 4; other *= 2) {
        total[k] += read_lane(total[k], lane ^ other), squares[k] += read_lane(squares[k], lane ^ other);
      }
      if (conv.tile_sums && lane % 4 == 0) {
        // With d = x − p: Σx = Σd + n·p, and Σx² = Σd² + p·(Σd + Σx).
        const double sum = total[k] + double(pivot[k]) * (rows * columns);
        ((double2*)conv.tile_sums)[std::int64_t(tile.spatial_index) * conv.output_channels + output + 8 * k] = {
            sum, squares[k] + pivot[k] * (total[k] + sum)};
      }
    }
  }

  DEVICE void consume(int warp, int thread) const {
    const int consumer = warp / 4;
    auto halos = halo_ring();
    auto steps = weight_ring(consumer);

    // One warp keeps the ring of weights full. Every tile goes through the same `length` steps.
    const unsigned length = (channels(conv.inputs) * taps() + channels(conv.shortcuts) * (1 + kIsFp8)) / kBlock;
    const unsigned all_steps = (tiles() - blockIdx.x + conv.program_count - 1) / conv.program_count * length;
    const Tile first = get_tile(blockIdx.x);
    const char* const stream = static_cast<const char*>(conv.weights) +
                               std::int64_t(first.phase * (conv.output_channels / kBlock) + first.block + consumer) * length * kStep;
    unsigned next = 0;
    const auto prefetch_weights = [&](Ring<kSteps> position) {
      if (warp % 4 == 0 && position.count < all_steps) {
        position.wait_until_empty();
        start_bulk_copy(weights(consumer, position.slot()), stream + next * kStep, kStep, position.full());
        next = next + 1 == length ? 0 : next + 1;
      }
    };
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) prefetch_weights(steps + step);

    // A step's buffers are released when it ends, by which time the next has been issued.
    const auto release_step = [&](bool ends_block) {
      arrive_for_warp((steps + -1).empty());
      if (ends_block) arrive_for_warp((halos + -1).empty());
      prefetch_weights(steps + (kSteps - 1));
    };

    // The second consumer starts a few taps late, and stays so. Each then has the tensor cores to itself while
    // the other finishes a tile.
    if (consumer == 1) wait(stagger_barrier(), 0);
    float sums[4 * kRows];

    for_each_tile([&](const Tile& tile) {
      if (conv.residual) {
        for_each_vector(tile, consumer, thread, [&](unsigned staged, std::int64_t index) {
          start_copy(staged, static_cast<const uint4*>(conv.residual) + index);
        });
      }
      bool has_accumulated = false;
      // A block of inputs, under side × side taps, the first of which starts `corner` bytes into the halo.
      const auto multiply_block = [&](auto side, unsigned corner) {
        constexpr int kSide = decltype(side)::value, kCount = kSide == 1 ? 1 + kIsFp8 : kSide * kSide;
        const unsigned start = (halo(halos.slot()) + corner) / 16;
        halos.wait_until_full();
#pragma unroll
        for (int step = 0; step < kCount; ++step, ++steps.count) {
          const int offset = kSide == 1 ? step * 4 * kPlane : step / kSide * kPitch + step % kSide * 16;
          const unsigned matrix = weights(consumer, steps.slot()) / 16;
          steps.wait_until_full();
          fence_mma();
#pragma unroll
          for (int plane = 0; plane < kStep / (16 * kBlock); plane += 2) {
            multiply<kSide == 1 ? kStorageType : kType>(sums, {matrix + plane * kBlock, kBlock, 8},
                                                 {start + (offset + plane * kPlane) / 16, kPlane / 16, kPitch / 16},
                                                 step || plane || has_accumulated);
          }
          commit_mma();
          wait_for_mma<1>();
          if (step || has_accumulated) release_step(step == 0);
          if (step == kCount / 2 && consumer == 0 && halos.count == 0) arrive_for_warp(stagger_barrier());
        }
        has_accumulated = true, ++halos.count;
      };
      for_each_block([&](auto is_shortcut, int) {
        if constexpr (decltype(is_shortcut)::value) multiply_block(Int<1>{}, kPitch + 16);
        else if (!kIsFp8 && conv.upsampling == 2) multiply_block(Int<2>{}, tile.phase / 2 * kPitch + tile.phase % 2 * 16);
        else multiply_block(Int<3>{}, 0);
      });
      wait_for_mma<0>();
      release_step(true);
      fence_registers(sums);
      run_epilogue(tile, consumer, thread, sums);
    });
  }

  DEVICE void run() const {
    const int warp = get_warp_index(), thread = threadIdx.x % 128;
    if (threadIdx.x == 0) halo_ring().init(128, 4 * conv.consumer_count), init_barrier(stagger_barrier(), 4);
    if (threadIdx.x == 32 || threadIdx.x == 64) weight_ring(warp - 1).init(1, 4);
    fence_async_proxy();
    __syncthreads();
    wait_for_previous_kernel();
    // Each thread starts with 168 registers.
    if (warp < 8) {
      set_registers<176, true>();
      if (warp / 4 < conv.consumer_count) consume(warp, thread);
    } else {
      set_registers<152, false>();
      load_pixels(thread);
    }
  }
};

template <Type kType, int kRows>
__global__ __launch_bounds__(kThreads, 1) void fused_conv(const __grid_constant__ FusedConv conv) {
  Program<kType, kRows>{conv, get_shared_base()}.run();
}

// run(kernel, its bytes of shared memory), with the kernel that suits `conv`.
template <Type kType = Type::kFp16, int kRows = 32, class Run>
void dispatch_kernel(const FusedConv& conv, Run run) {
  if (conv.type == kType && conv.tile_rows == kRows) run(fused_conv<kType, kRows>, Program<kType, kRows>::kSharedBytes);
  else if constexpr (kRows > 8) dispatch_kernel<kType, kRows / 2>(conv, run);
  else if constexpr (kType != Type::kFp8) dispatch_kernel<static_cast<Type>(int(kType) + 1)>(conv, run);
}

}  // namespace fastdiff::cuda
