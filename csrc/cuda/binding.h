// The Python binding of the CUDA convolution. Its argument is a `ConvLaunch` of ops/backends/cuda_ops.py, which
// has checked the shapes, dtypes and device of the tensors.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>

#include "fused_conv.h"

namespace fastdiff::cuda {

// Reads the fields of a `ConvLaunch` by name, and rejects the values that the kernel cannot run with.
struct LaunchReader {
  pybind11::handle fields;

  static void require(bool is_valid, const std::string& expected, long long actual) {
    if (!is_valid) throw pybind11::value_error("cuda_conv: expected " + expected + ", got " + std::to_string(actual));
  }

  int read_int(const char* name) const { return fields.attr(name).cast<int>(); }

  int read_multiple(const char* name, int factor) const {
    const int value = read_int(name);
    require(value % factor == 0, name + (" to be a multiple of " + std::to_string(factor)), value);
    return value;
  }

  // Null for None.
  template <class Value = void>
  Value* read_pointer(const char* name) const {
    const pybind11::object tensor = fields.attr(name);
    const auto address = tensor.is_none() ? 0 : tensor.attr("data_ptr")().cast<std::uintptr_t>();
    require(address % 16 == 0, name + std::string(" at offset 0 from a 16-byte boundary"), address % 16);
    return reinterpret_cast<Value*>(address);
  }

  Source read_source(const char* name) const {
    const pybind11::object tensor = fields.attr(name);
    const int channels = tensor.is_none() ? 0 : tensor.attr("size")(3).cast<int>();
    require(channels % kBlock == 0, name + std::string(" to have a multiple of 64 channels"), channels);
    return {read_pointer(name), channels};
  }

  FusedConv read_conv() const {
    FusedConv conv{};
    conv.inputs[0] = read_source("first_input");
    conv.inputs[1] = read_source("second_input");
    conv.shortcuts[0] = read_source("first_shortcut");
    conv.shortcuts[1] = read_source("second_shortcut");
    conv.weights = read_pointer("weights");
    conv.weight_scale = read_pointer<float>("weight_scale");
    conv.moments = read_pointer<float>("moments");
    conv.norm_weight = read_pointer<float>("norm_weight");
    conv.norm_bias = read_pointer<float>("norm_bias");
    conv.bias = read_pointer<float>("bias");
    conv.residual = read_pointer("residual");
    conv.result = read_pointer("result");
    conv.activated = read_pointer("activated");
    conv.tile_sums = read_pointer<double>("tile_sums");
    conv.sample_count = read_int("sample_count");
    conv.height = read_int("height");
    conv.width = read_int("width");
    conv.bias_stride = read_int("bias_stride");
    conv.upsampling = read_int("upsampling");
    conv.tile_rows = read_int("tile_rows");
    conv.consumer_count = read_int("consumer_count");
    conv.program_count = read_int("program_count");
    const int rows = conv.tile_rows, type_index = read_int("type_index");
    require(rows == 8 || rows == 16 || rows == 32, "tile_rows to be 8, 16 or 32", rows);
    require(conv.consumer_count == 1 || conv.consumer_count == 2, "consumer_count to be 1 or 2", conv.consumer_count);
    require(unsigned(type_index) <= unsigned(Type::kFp8), "type_index to be 0, 1 or 2", type_index);
    conv.type = Type(type_index);
    conv.output_channels = read_multiple("output_channels", conv.consumer_count * kBlock);
    return conv;
  }
};

inline void bind(pybind11::module_& module) {
  module.def(
      "cuda_conv",
      [](pybind11::handle fields, int device_index, std::uintptr_t stream) {
        launch_conv(LaunchReader{fields}.read_conv(), device_index, reinterpret_cast<void*>(stream));
      },
      pybind11::arg("launch"), pybind11::arg("device_index"), pybind11::arg("stream"));
}

}  // namespace fastdiff::cuda
