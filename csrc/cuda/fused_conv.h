// conv3x3(silu(norm(inputs))) + shortcut + bias + residual, on Hopper, with no pass of its own for the norm.
#pragma once

namespace fastdiff::cuda {

// The width of a tile in pixels, and the channels of a block of inputs or of outputs.
constexpr int kColumns = 8, kBlock = 64;

// Of the products. With kFp8, images and the shortcut's weights are fp16.
enum class Type { kFp16, kBf16, kFp8 };

struct Source {
  const void* image;  // (N, H, W, channels)
  int channels;       // 0 if there is none
};

struct FusedConv {
  Source inputs[2], shortcuts[2];
  const void* weights;                     // with the shortcut's, as `packing.pack_for_hopper` lays them out
  const float* weight_scale;               // (outputs), in fp8 alone
  const float* moments;                    // (N, inputs, 2): mean and inverse deviation; null with no groups
  const float *norm_weight, *norm_bias;    // null with no norm, and then there is no SiLU either
  const float* bias;
  const void* residual;  // may be null
  void* result;
  void* activated;    // if not null, receives silu(norm(inputs)), which the weights' gradient needs
  double* tile_sums;  // (N, tiles, outputs, 2): Σx and Σx²; may be null
  int sample_count, height, width;  // of the inputs
  int output_channels, bias_stride;
  int upsampling;      // 2: upsample first, as four phases of 2×2 taps
  int tile_rows;       // of a tile: 8, 16 or 32
  int consumer_count;  // blocks of outputs that share a tile's inputs: 1 or 2
  int program_count;   // a multiple of the tiles that share their inputs, and at most the number of tiles
  Type type;
};

void launch_conv(const FusedConv& conv, int device, void* stream);

}  // namespace fastdiff::cuda
