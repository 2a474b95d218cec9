// Compiled once for each instruction set, with ISA naming its namespace.
#include "conv.h"
#include "muon.h"
#include "planes.h"
#include "weight_gradient.h"

namespace fastdiff::ISA {

extern const Engine engine;
const Engine engine{ISA_NAME, conv, conv_weight_gradient, pointwise, channel_sums, norm_silu_gradient,
                    rounded_floats, round_weights, from_planes, to_planes,
                    transpose_taps, pointwise_weight_gradient, muon_step};

}  // namespace fastdiff::ISA
