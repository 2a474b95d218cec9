// Runs the CUDA kernel's own source on a CPU, with the layouts of the PTX manual, in place of hopper.cuh.
//
// Each thread is a fibre. Shared memory starts as NaN, a bulk copy lands at once, and a product or a small copy
// happens only when it is waited for: a buffer that is read or released too soon gives a wrong result.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "cuda/binding.h"

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace fastdiff::cuda {

using std::min;
struct float2 { float x, y; };
struct double2 { double x, y; };
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct Matrix { unsigned start, plane, group; };
using Work = std::vector<std::function<void()>>;

struct Thread {
  ucontext_t context;
  Work copies, issued;
  std::deque<Work> committed;
  unsigned row;
  float value;
  std::function<bool()> is_ready;
  bool finished;
  alignas(16) char stack[1 << 16];
};

struct Barrier { int arrivals = 0, missing = 0, phase = 0; };

struct { unsigned x; } threadIdx, blockIdx;
std::vector<Thread> threads(384);
std::map<unsigned, Barrier> barriers;  // by address, or above any address for those that sync_threads uses
ucontext_t scheduler;
alignas(16) char shared_bytes[227 << 10];

Thread& self() { return threads[threadIdx.x]; }
int lane() { return threadIdx.x % 32; }
Thread& get_warp_thread(int other) { return threads[threadIdx.x - lane() + other]; }
int get_warp_index() { return threadIdx.x / 32; }
unsigned get_shared_base() { return 0; }
unsigned make_opaque(unsigned value) { return value; }
float fast_tanh(float x) { return std::tanh(x); }
template <int, bool> void set_registers() {}
template <class Sums> void fence_registers(Sums&) {}
void fence_async_proxy() {}
void wait_for_previous_kernel() {}
void fence_mma() {}
template <class Value> Value& shared_at(unsigned address) { return *reinterpret_cast<Value*>(shared_bytes + address); }

void init_barrier(unsigned barrier, int arrivals) { barriers[barrier] = {arrivals, arrivals, 0}; }

void arrive(unsigned address) {
  if (Barrier& barrier = barriers.at(address); --barrier.missing == 0) barrier.missing = barrier.arrivals, ++barrier.phase;
}

void wait(unsigned address, int parity) {
  self().is_ready = [&barrier = barriers.at(address), parity] { return barrier.phase % 2 != parity; };
  if (!self().is_ready()) swapcontext(&self().context, &scheduler);
}

void sync_threads(unsigned count) {
  const unsigned address = count << 20 | threadIdx.x / count;
  if (!barriers.count(address)) init_barrier(address, count);
  const int parity = barriers[address].phase % 2;
  arrive(address), wait(address, parity);
}

void __syncthreads() { sync_threads(threads.size()); }
void sync_warpgroup(int) { sync_threads(128); }

void arrive_for_warp(unsigned barrier) {
  if (sync_threads(32); lane() == 0) arrive(barrier);
}

void start_bulk_copy(unsigned to, const void* from, int bytes, unsigned barrier) {
  if (sync_threads(32); lane() == 0) std::memcpy(shared_bytes + to, from, bytes), arrive(barrier);
}

void start_copy(unsigned to, const uint4* from) { self().copies.push_back([=] { shared_at<uint4>(to) = *from; }); }

void wait_for_copies() {
  for (const auto& copy : std::exchange(self().copies, {})) copy();
}

float read_lane(float value, int other) {
  self().value = value, sync_threads(32);
  value = get_warp_thread(other).value, sync_threads(32);
  return value;
}

// visit(matrix, half, value): a lane has the values of column lane / 4 in two rows, which lanes 8·matrix… name.
template <class Visit>
void transpose(unsigned row, Visit visit) {
  self().row = row, sync_threads(32);
  for (int i = 0; i < 8; ++i) {
    visit(i / 2, i % 2, shared_at<std::uint16_t>(get_warp_thread(i / 2 * 8 + lane() % 4 * 2 + i % 2).row + lane() / 4 * 2));
  }
  sync_threads(32);
}

void load_transposed(unsigned (&to)[4], unsigned row) {
  transpose(row, [&](int i, int half, std::uint16_t value) { to[i] = half ? to[i] | value << 16 : value; });
}

void store_transposed(unsigned row, const unsigned (&from)[4]) {
  transpose(row, [&](int i, int half, std::uint16_t& value) { value = from[i] >> 16 * half; });
}

// Every value of a type, by its bits. The non-negative ones rise with them, up to the first that is not finite.
template <Type kType>
const std::vector<float> kValues = [] {
  const int bits = kType == Type::kFp8 ? 8 : 16, mantissa = kType == Type::kFp8 ? 3 : kType == Type::kFp16 ? 10 : 7;
  const int sign = 1 << (bits - 1), one = 1 << mantissa, bias = sign / one / 2 - 1;
  std::vector<float> values(2 * sign, NAN);
  for (int i = 0; i < sign - (kType == Type::kFp8 ? 1 : one); ++i) {
    values[i] = std::ldexp(i < one ? i : one + i % one, std::max(i / one, 1) - bias - mantissa);
    values[sign + i] = -values[i];
  }
  return values;
}();

template <Type kType>
unsigned round_to_nearest(float x) {
  const auto& values = kValues<kType>;
  const unsigned sign = values.size() / 2;
  if (std::isnan(x)) return sign - 1;
  unsigned i = std::partition_point(&values[0], &values[sign], [&](float v) { return v <= std::abs(x); }) - &values[1];
  const float below = std::abs(x) - values[i], above = values[i + 1] - std::abs(x);
  return (i + (above < below || (above == below && i % 2))) | (x < 0 ? sign : 0);
}

template <Type kType>
unsigned pack(float low, float high) { return round_to_nearest<kType>(low) | round_to_nearest<kType>(high) << (kType == Type::kFp8 ? 8 : 16); }

template <Type kType>
float2 unpack(unsigned pair) { return {kValues<kType>[pair & 0xffff], kValues<kType>[pair >> 16]}; }

template <Type kType, int kCount>
void multiply(float (&sums)[kCount], Matrix weights, Matrix pixels, bool accumulate) {
  self().issued.push_back([=, &sums] {
    using Bits = std::conditional_t<kType == Type::kFp8, std::uint8_t, std::uint16_t>;
    const auto at = [](Matrix matrix, int row, int byte) {
      const unsigned unit = matrix.start + row / 8 * matrix.group + row % 8 + byte / 16 * matrix.plane;
      return kValues<kType>[shared_at<Bits>(16 * unit + byte % 16)];
    };
    for (int i = 0; i < kCount; ++i) {
      const int row = get_warp_index() % 4 * 16 + lane() / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
      if (!accumulate) sums[i] = 0;
      for (int byte = 0; byte < 32; byte += sizeof(Bits)) sums[i] += at(weights, row, byte) * at(pixels, column, byte);
    }
  });
}

void commit_mma() { self().committed.push_back(std::exchange(self().issued, {})); }

template <int kPendingGroups>
void wait_for_mma() {
  for (auto& groups = self().committed; groups.size() > kPendingGroups; groups.pop_front()) {
    for (const auto& product : groups.front()) product();
  }
}

}  // namespace fastdiff::cuda

#include "cuda/fused_conv.cuh"

namespace fastdiff::cuda {

std::function<void()> running;

void run_program() {
  std::memset(shared_bytes, 0xff, sizeof shared_bytes);
  barriers.clear();
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    thread.finished = false, thread.is_ready = [] { return true; };
    makecontext(&thread.context, +[] { running(), self().finished = true; }, 0);
  }
  for (bool has_progressed = true; std::exchange(has_progressed, false);) {
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
      if (!self().finished && self().is_ready()) swapcontext(&scheduler, &self().context), has_progressed = true;
    }
  }
  for (const Thread& thread : threads) {
    if (!thread.finished) throw std::runtime_error("the kernel would hang");
  }
}

void launch_conv(const FusedConv& conv, int, void*) {
  dispatch_kernel(conv, [&](auto kernel, unsigned bytes) {
    if (bytes > sizeof shared_bytes) throw std::runtime_error("the GPU has less shared memory");
    running = [&] { kernel(conv); };
    for (blockIdx.x = 0; int(blockIdx.x) < conv.program_count; ++blockIdx.x) run_program();
  });
}

}  // namespace fastdiff::cuda

PYBIND11_MODULE(emulated_gpu, module) { fastdiff::cuda::bind(module); }
