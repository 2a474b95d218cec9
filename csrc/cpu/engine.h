// The CPU engine's interface. Images are float32, dense and channels last: (n, h, w, channels).
#pragma once

#include <cstdint>

namespace fastdiff {

using Index = std::int64_t;

// One or two images that are read as if concatenated along their channels.
struct Images {
  const float* part[2];
  Index channels[2];
  Index n, h, w;
  Index total_channels() const { return channels[0] + channels[1]; }
};

// A group norm, resolved for each sample and channel: (n, kAffineRows, channels).
// The norm is (x − mean)·scale + shift. Subtracting first keeps the precision under a large mean.
enum AffineRow { kMean, kInverseStd, kScale, kShift, kAffineRows };

// The transposed modes give the input's gradient from the output's.
enum class Mode { kSame, kUp, kDown, kUpTransposed, kDownTransposed };

// kByTiles gives each thread its own tiles. kByChannels shares the tiles, and gives each thread its own weights:
// output channels, which it transforms piece by piece, or in 16 bits positions.
enum class Split { kAuto, kByTiles, kByChannels };

struct Conv {
  Images input;
  const float* affine;  // with it, the input passes through the norm and SiLU first
  Mode mode;
  Index out_channels;

  // Every mode is a stride-1 convolution on some grid, which is the finer of input and output.
  Index grid(Index side) const { return mode == Mode::kUp || mode == Mode::kDownTransposed ? 2 * side : side; }
  Index output(Index side) const {
    return mode == Mode::kDown || mode == Mode::kUpTransposed ? side / 2 : grid(side);
  }
};

// `exact` is (3, 3, in, out) or (in, out). With `rounded`, from `round_weights`, products are taken in 16 bits.
struct Weights {
  const float *exact, *rounded;
};

struct Kernel {
  Index inputs, outputs;
  bool pointwise;
  Mode mode;
};

struct Planes {
  Index n, channels, h, w, patch;  // h and w count patches
};

struct Epilogue {
  const float* bias;  // (n, out_channels), or one row for all if bias_stride is 0; may be null
  Index bias_stride;
  const float* residual;  // may be null
  float* output;
  double* sums;  // (n, out_channels, 2): Σy and Σy²; may be null
  Images shortcut{};  // if it has channels, its 1×1 convolution is the residual
  Weights shortcut_weights{};
};

struct NormGradients {
  float* part[2];
  float* weight;
  float* bias;
  const float* accumulated[2] = {};  // gradients of the same inputs by other paths, which are added; may be null
};

struct MuonMatrix {
  float *weight, *momentum;
  const float* gradient;
  Index rows, columns;
};

struct MuonSettings {
  float rate, decay, momentum;
};

// One for each instruction set, all compiled from engine.cpp.
struct Engine {
  const char* name;
  void (*conv)(const Conv&, const Weights&, const Epilogue&, Split, int threads);
  void (*conv_weight_gradient)(const Conv&, const float* output_gradient, float* gradient, int threads);
  void (*pointwise)(const Images&, const Weights&, Index out_channels, float* output, int threads);
  void (*channel_sums)(const Images&, double* sums, int threads);
  void (*norm_silu_gradient)(const Images&, const float* affine, Index groups, const float* output_gradient,
                             const NormGradients&, int threads);
  Index (*rounded_floats)(const Kernel&);
  void (*round_weights)(const Kernel&, const float* weight, float* rounded, int threads);
  void (*from_planes)(const Planes&, const float* planes, float* image, int threads);
  void (*to_planes)(const Planes&, const float* image, float* planes, int threads);
  void (*transpose_taps)(const float* weight, Index taps, Index rows, Index columns, float* transposed, int threads);
  void (*pointwise_weight_gradient)(const Images&, const float* output_gradient, Index out_channels, float* gradient, int threads);
  void (*muon_step)(const MuonMatrix*, Index count, const MuonSettings&, int threads);
};

}  // namespace fastdiff
