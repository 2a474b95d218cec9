// fastdiff._C: checks every argument, then calls the engine without the GIL. It takes NumPy views of
// tensors and does not link libtorch, so one build serves every torch version.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#ifdef FASTDIFF_AVXVNNI
#include <cpuid.h>
#endif

#include <atomic>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cpu/engine.h"
#include "cpu/memory.h"
#ifdef FASTDIFF_CUDA
#include "cuda/binding.h"
#endif

namespace py = pybind11;

namespace fastdiff {

namespace avx512vnni { extern const Engine engine; }
namespace avx512 { extern const Engine engine; }
namespace avxvnni { extern const Engine engine; }
namespace avx2 { extern const Engine engine; }
namespace portable { extern const Engine engine; }

namespace {

using Arrays = std::vector<py::array>;
using Shape = std::vector<Index>;
using Optional = std::optional<py::array>;
constexpr Index kAny = -1;

// The engines that this processor can run, the fastest first.
std::vector<const Engine*> list_supported_engines() {
  std::vector<const Engine*> engines;
#ifdef FASTDIFF_AVX2  // which each of the other x86 engines implies
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef FASTDIFF_AVX512
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef FASTDIFF_AVX512VNNI
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) engines.push_back(&avx512vnni::engine);
#endif
  if (has_avx512) engines.push_back(&avx512::engine);
#endif
#ifdef FASTDIFF_AVXVNNI
  unsigned a, b, c, d;  // few compilers have a name for this one
  if (has_avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) engines.push_back(&avxvnni::engine);
#endif
  if (has_avx2) engines.push_back(&avx2::engine);
#endif
  engines.push_back(&portable::engine);
  return engines;
}

std::atomic<const Engine*> engine;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

template <class Size>
std::string describe(const Size* sizes, std::size_t count) {
  std::string text = "(";
  for (std::size_t i = 0; i < count; ++i) text += (i ? ", " : "") + (sizes[i] == kAny ? "any" : std::to_string(sizes[i]));
  return text + ")";
}

template <class T = float>
const T* validate_array(const char* name, const py::array& array, const Shape& shape) {
  if (!py::isinstance<py::array_t<T>>(array)) {
    throw py::type_error(py::str("{}: expected {}, got {}").format(name, py::dtype::of<T>(), array.dtype()));
  }
  bool matches = std::size_t(array.ndim()) == shape.size() && array.size() > 0;
  for (std::size_t i = 0; matches && i < shape.size(); ++i) matches = shape[i] == kAny || shape[i] == array.shape(i);
  if (!matches) {
    throw py::value_error(std::string(name) + ": expected a non-empty array of shape " +
                          describe(shape.data(), shape.size()) + ", got " + describe(array.shape(), array.ndim()));
  }
  if (!(array.flags() & py::array::c_style)) throw py::value_error(std::string(name) + ": expected a contiguous array");
  return static_cast<const T*>(array.data());
}

template <class T = float>
py::array_t<T> allocate_array(const Shape& shape) {
  std::size_t bytes = sizeof(T);
  for (const Index size : shape) require(!__builtin_mul_overflow(bytes, size, &bytes), "shape: the result's size in bytes overflows");
  auto buffer = std::make_unique<Buffer>(bytes);
  const py::capsule owner(buffer.get(), [](void* pointer) { delete static_cast<Buffer*>(pointer); });
  return py::array_t<T>(shape, buffer.release()->as<T>(), owner);
}

template <class Function, class... Arguments>
void run(Function Engine::*function, int threads, const Arguments&... arguments) {
  require(threads >= 1 && threads <= 4096, "threads: expected 1 to 4096");
  const py::gil_scoped_release release;
  (engine.load()->*function)(arguments..., threads);
}

Images parse_images(const Arrays& inputs) {
  require(inputs.size() == 1 || inputs.size() == 2, "inputs: expected one or two images");
  const float* first = validate_array("inputs[0]", inputs[0], {kAny, kAny, kAny, kAny});
  Images x{{first, first}, {inputs[0].shape(3), 0}, inputs[0].shape(0), inputs[0].shape(1), inputs[0].shape(2)};
  if (inputs.size() == 2) {
    x.part[1] = validate_array("inputs[1]", inputs[1], {x.n, x.h, x.w, kAny});
    x.channels[1] = inputs[1].shape(3);
  }
  return x;
}

const float* validate_affine(const py::array& affine, const Images& x) {
  return validate_array("affine", affine, {x.n, kAffineRows, x.total_channels()});
}

Mode parse_resample(const std::string& name) {
  require(name == "none" || name == "up" || name == "down", "resample: expected none, up or down");
  return name == "up" ? Mode::kUp : name == "down" ? Mode::kDown : Mode::kSame;
}

Conv make_conv(const Images& x, const Optional& affine, Mode mode, Index outputs) {
  const bool halves = mode == Mode::kDown || mode == Mode::kUpTransposed;
  require(!halves || (x.h % 2 == 0 && x.w % 2 == 0), "inputs: expected an even height and width for downsampling");
  return {x, affine ? validate_affine(*affine, x) : nullptr, mode, outputs};
}

Shape get_output_shape(const Conv& conv) {
  return {conv.input.n, conv.output(conv.input.h), conv.output(conv.input.w), conv.out_channels};
}

// Weights in 16 bits, laid out for one engine.
struct RoundedWeights {
  const Engine* creator;
  Kernel kernel;
  Buffer data;

  RoundedWeights(const Engine* creator, const Kernel& kernel)
      : creator(creator), kernel(kernel), data(sizeof(float) * creator->rounded_floats(kernel)) {}
};

std::unique_ptr<RoundedWeights> round_weights(const py::array& weight, const std::string& resample, int threads) {
  const Index rank = weight.ndim();
  const float* exact = validate_array("weight", weight, rank == 2 ? Shape{kAny, kAny} : Shape{3, 3, kAny, kAny});
  const Kernel kernel{weight.shape(rank - 2), weight.shape(rank - 1), rank == 2, parse_resample(resample)};
  auto rounded = std::make_unique<RoundedWeights>(engine.load(), kernel);
  run(&Engine::round_weights, threads, kernel, exact, rounded->data.as());
  return rounded;
}

Weights make_weights(const float* exact, const RoundedWeights* rounded, const Kernel& expected) {
  if (!rounded) return {exact, nullptr};
  const Kernel& actual = rounded->kernel;
  require(rounded->creator == engine.load() && actual.inputs == expected.inputs && actual.outputs == expected.outputs &&
              actual.pointwise == expected.pointwise && actual.mode == expected.mode,
          "rounded: expected weights that were rounded for this layer and instruction set");
  return {exact, rounded->data.as()};
}

Weights make_pointwise_weights(const Images& x, const py::array& weight, const RoundedWeights* rounded, Index outputs) {
  const float* exact = validate_array("weight", weight, {x.total_channels(), outputs});
  return make_weights(exact, rounded, {x.total_channels(), weight.shape(1), true, Mode::kSame});
}

using Shortcut = std::tuple<Arrays, py::array, const RoundedWeights*>;  // inputs, weight, and perhaps it rounded

py::tuple conv(const Arrays& inputs, const Optional& affine, const py::array& weight, const py::array& bias,
               const Optional& residual, const std::string& resample, int threads, const RoundedWeights* rounded,
               const std::optional<Shortcut>& shortcut, bool with_sums, Split split) {
  const Images x = parse_images(inputs);
  const float* exact = validate_array("weight", weight, {3, 3, x.total_channels(), kAny});
  const Conv conv = make_conv(x, affine, parse_resample(resample), weight.shape(3));
  const bool shared_bias = bias.ndim() && bias.shape(0) == 1;
  Epilogue epilogue{validate_array("bias", bias, {shared_bias ? 1 : x.n, conv.out_channels}), shared_bias ? 0 : conv.out_channels,
                    residual ? validate_array("residual", *residual, get_output_shape(conv)) : nullptr, nullptr, nullptr};
  if (shortcut) {
    const auto& [parts, matrix, rounded_matrix] = *shortcut;
    const Images& s = epilogue.shortcut = parse_images(parts);
    require(!residual && Shape{s.n, s.h, s.w, conv.out_channels} == get_output_shape(conv),
            "shortcut: expected the output's size, and no residual");
    epilogue.shortcut_weights = make_pointwise_weights(s, matrix, rounded_matrix, conv.out_channels);
  }
  auto output = allocate_array(get_output_shape(conv));
  std::optional<py::array_t<double>> sums;
  if (with_sums) epilogue.sums = sums.emplace(Shape{x.n, conv.out_channels, 2}).mutable_data();
  epilogue.output = output.mutable_data();
  run(&Engine::conv, threads, conv, make_weights(exact, rounded, {x.total_channels(), conv.out_channels, false, conv.mode}),
      epilogue, split);
  return py::make_tuple(output, sums);
}

py::array conv_input_gradient(const py::array& output_gradient, const py::array& weight, const std::string& resample,
                              int threads) {
  const Images dy = parse_images({output_gradient});
  const float* weights = validate_array("weight", weight, {3, 3, kAny, dy.channels[0]});
  const Mode forward = parse_resample(resample);
  const Mode mode = forward == Mode::kUp ? Mode::kUpTransposed : forward == Mode::kDown ? Mode::kDownTransposed : forward;
  const Conv conv = make_conv(dy, std::nullopt, mode, weight.shape(2));
  const Buffer transposed(weight.nbytes());
  run(&Engine::transpose_taps, threads, weights, 9, weight.shape(2), weight.shape(3), transposed.as());
  auto gradient = allocate_array(get_output_shape(conv));
  run(&Engine::conv, threads, conv, Weights{transposed.as(), nullptr}, Epilogue{nullptr, 0, nullptr, gradient.mutable_data(), nullptr}, Split::kAuto);
  return gradient;
}

py::array conv_weight_gradient(const Arrays& inputs, const Optional& affine, const py::array& output_gradient,
                               const std::string& resample, int threads) {
  const Conv conv = make_conv(parse_images(inputs), affine, parse_resample(resample), parse_images({output_gradient}).channels[0]);
  const float* dy = validate_array("output_gradient", output_gradient, get_output_shape(conv));
  auto gradient = allocate_array({3, 3, conv.input.total_channels(), conv.out_channels});
  run(&Engine::conv_weight_gradient, threads, conv, dy, gradient.mutable_data());
  return gradient;
}

py::array pointwise(const Arrays& inputs, const py::array& weight, const RoundedWeights* rounded, int threads) {
  const Images x = parse_images(inputs);
  const Weights weights = make_pointwise_weights(x, weight, rounded, kAny);
  auto output = allocate_array({x.n, x.h, x.w, weight.shape(1)});
  run(&Engine::pointwise, threads, x, weights, weight.shape(1), output.mutable_data());
  return output;
}

// The weight's, and then each input's.
py::list pointwise_gradients(const Arrays& inputs, const py::array& weight, const py::array& output_gradient, int threads) {
  const Images x = parse_images(inputs), dy = parse_images({output_gradient});
  const Index outputs = dy.channels[0];
  validate_array("output_gradient", output_gradient, {x.n, x.h, x.w, outputs});
  const float* rows = validate_array("weight", weight, {x.total_channels(), outputs});
  py::list gradients;
  const auto append_gradient = [&](py::array_t<float> gradient) { return gradients.append(gradient), gradient.mutable_data(); };
  run(&Engine::pointwise_weight_gradient, threads, x, dy.part[0], outputs, append_gradient(allocate_array({x.total_channels(), outputs})));
  const Buffer transposed(weight.nbytes());
  for (std::size_t i = 0; i < inputs.size(); rows += x.channels[i++] * outputs) {
    run(&Engine::transpose_taps, threads, rows, 1, x.channels[i], outputs, transposed.as());
    run(&Engine::pointwise, threads, dy, Weights{transposed.as(), nullptr}, x.channels[i], append_gradient(allocate_array({x.n, x.h, x.w, x.channels[i]})));
  }
  return gradients;
}

void muon_step(Arrays weights, Arrays momenta, const Arrays& gradients, float rate, float decay, float momentum, int threads) {
  require(momenta.size() == weights.size() && gradients.size() == weights.size(), "expected a momentum and a gradient for each weight");
  std::vector<MuonMatrix> matrices;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    validate_array("weight", weights[i], {3, 3, kAny, kAny});
    const Shape shape{3, 3, weights[i].shape(2), weights[i].shape(3)};
    validate_array("momentum", momenta[i], shape);
    matrices.push_back({static_cast<float*>(weights[i].mutable_data()), static_cast<float*>(momenta[i].mutable_data()),
                        validate_array("gradient", gradients[i], shape), 9 * shape[2], shape[3]});
  }
  run(&Engine::muon_step, threads, matrices.data(), Index(matrices.size()), MuonSettings{rate, decay, momentum});
}

py::array from_planes(const py::array& planes, Index patch, int threads) {
  const float* values = validate_array("planes", planes, {kAny, kAny, kAny, kAny});
  require(patch > 0 && planes.shape(2) % patch == 0 && planes.shape(3) % patch == 0, "patch: expected a divisor of both sides");
  const Planes shape{planes.shape(0), planes.shape(1), planes.shape(2) / patch, planes.shape(3) / patch, patch};
  auto image = allocate_array({shape.n, shape.h, shape.w, shape.channels * patch * patch});
  run(&Engine::from_planes, threads, shape, values, image.mutable_data());
  return image;
}

py::array to_planes(const py::array& image, Index patch, int threads) {
  const Images x = parse_images({image});
  require(patch > 0 && x.channels[0] % patch == 0 && x.channels[0] / patch % patch == 0, "patch: its square must divide the channels");
  const Planes shape{x.n, x.channels[0] / patch / patch, x.h, x.w, patch};
  auto planes = allocate_array({x.n, shape.channels, x.h * patch, x.w * patch});
  run(&Engine::to_planes, threads, shape, x.part[0], planes.mutable_data());
  return planes;
}

py::array channel_sums(const py::array& image, int threads) {
  const Images x = parse_images({image});
  py::array_t<double> sums(Shape{x.n, x.channels[0], 2});
  run(&Engine::channel_sums, threads, x, sums.mutable_data());
  return sums;
}

// The sum over pixels, in a row for each sample or one for all.
py::array bias_gradient(const py::array& output_gradient, bool shared, int threads) {
  Images dy = parse_images({output_gradient});
  if (shared) dy.h *= std::exchange(dy.n, 1);
  std::vector<double> sums(2 * dy.n * dy.channels[0]);
  run(&Engine::channel_sums, threads, dy, sums.data());
  py::array_t<float> gradient(Shape{dy.n, dy.channels[0]});
  for (std::size_t i = 0; i < sums.size() / 2; ++i) gradient.mutable_data()[i] = sums[2 * i];
  return gradient;
}

void require_groups(Index groups, Index channels) {
  require(groups == 0 || (groups > 0 && channels % groups == 0), "groups: expected 0 or a divisor of the channels");
}

// `sums` is (n, channels, 2) over `pixels` pixels. With no groups, only its shape matters.
py::array norm_affine(const py::array& sums, Index pixels, const py::array& weight, const py::array& bias, Index groups,
                      double eps) {
  const double* moments = validate_array<double>("sums", sums, {kAny, kAny, 2});
  const Index samples = sums.shape(0), channels = sums.shape(1);
  const float *gamma = validate_array("norm weight", weight, {channels}), *beta = validate_array("norm bias", bias, {channels});
  require_groups(groups, channels);
  py::array_t<float> affine(Shape{samples, kAffineRows, channels});
  const Index size = groups ? channels / groups : channels;
  for (Index n = 0; n < samples; ++n) {
    float* rows = affine.mutable_data(n);
    for (Index first = 0; first < channels; first += size) {
      double mean = 0, square = 0, inverse_std = 1;
      if (groups) {
        for (Index c = first; c < first + size; ++c) {
          mean += moments[2 * (n * channels + c)];
          square += moments[2 * (n * channels + c) + 1];
        }
        mean /= size * pixels;
        inverse_std = 1 / std::sqrt(std::max(square / (size * pixels) - mean * mean, 0.0) + eps);
      }
      for (Index c = first; c < first + size; ++c) {
        rows[kMean * channels + c] = mean;
        rows[kInverseStd * channels + c] = inverse_std;
        rows[kScale * channels + c] = gamma[c] * inverse_std;
        // The mean's float32 rounding error is folded into the shift.
        rows[kShift * channels + c] = beta[c] - (mean - float(mean)) * gamma[c] * inverse_std;
      }
    }
  }
  return affine;
}

py::tuple norm_silu_gradient(const Arrays& inputs, const py::array& affine, Index groups,
                             const py::array& output_gradient, const std::vector<Optional>& accumulated, int threads) {
  const Images x = parse_images(inputs);
  require(accumulated.size() == inputs.size(), "accumulated: expected a gradient or None for each input");
  const Index channels = x.total_channels();
  require_groups(groups, channels);
  const float *rows = validate_affine(affine, x), *dy = validate_array("output_gradient", output_gradient, {x.n, x.h, x.w, channels});
  py::array_t<float> weight(Shape{channels}), bias(Shape{channels});
  NormGradients gradients{{nullptr, nullptr}, weight.mutable_data(), bias.mutable_data()};
  py::list parts;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    auto part = allocate_array({x.n, x.h, x.w, x.channels[i]});
    gradients.part[i] = part.mutable_data();
    if (accumulated[i]) gradients.accumulated[i] = validate_array("accumulated", *accumulated[i], {x.n, x.h, x.w, x.channels[i]});
    parts.append(part);
  }
  run(&Engine::norm_silu_gradient, threads, x, rows, groups, dy, gradients);
  return py::make_tuple(parts, weight, bias);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Engine* supported : list_supported_engines()) names.push_back(supported->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Engine* supported : list_supported_engines()) {
    if (supported->name == name) return engine.store(supported);
  }
  throw py::value_error("name: expected an instruction set that this build and processor support, got " + name);
}

}  // namespace
}  // namespace fastdiff

PYBIND11_MODULE(_C, module) {
  using namespace fastdiff;
  using namespace py::literals;
  engine = list_supported_engines().front();
  py::enum_<Split>(module, "Split").value("AUTO", Split::kAuto).value("BY_TILES", Split::kByTiles).value("BY_CHANNELS", Split::kByChannels);
  py::class_<RoundedWeights>(module, "RoundedWeights");
  module.def("conv", &conv, "inputs"_a, "affine"_a, "weight"_a, "bias"_a, "residual"_a, "resample"_a, "threads"_a,
             "rounded"_a = nullptr, "shortcut"_a = py::none(), "with_sums"_a = true, "split"_a = Split::kAuto);
  module.def("round_weights", &round_weights);
  module.def("pointwise_gradients", &pointwise_gradients);
  module.def("bias_gradient", &bias_gradient);
  module.def("muon_step", &muon_step);
  module.def("from_planes", &from_planes);
  module.def("to_planes", &to_planes);
  module.def("conv_input_gradient", &conv_input_gradient);
  module.def("conv_weight_gradient", &conv_weight_gradient);
  module.def("pointwise", &pointwise);
  module.def("channel_sums", &channel_sums);
  module.def("norm_affine", &norm_affine);
  module.def("norm_silu_gradient", &norm_silu_gradient);
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  module.def("release_memory", &release_memory);
#ifdef FASTDIFF_CUDA
  cuda::bind(module);
#endif
}
