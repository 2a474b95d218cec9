// Clang's OpenMP entry points, implemented on GCC's runtime.
//
// On Linux torch runs on libgomp, and Clang can only emit calls to libomp. With both loaded, each pool's idle
// threads spin on the cores that the other needs. These are the entry points of parallel regions, barriers
// and loops with no chunk size. Any other construct leaves a symbol undefined, and the module does not load.

#include <omp.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <tuple>
#include <utility>

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_barrier();
bool GOMP_loop_dynamic_start(long start, long stop, long step, long chunk, long* first, long* end);
bool GOMP_loop_guided_start(long start, long stop, long step, long chunk, long* first, long* end);
bool GOMP_loop_runtime_next(long* first, long* end);  // goes on with the schedule that was started
void GOMP_loop_end_nowait();
}

namespace {

// A region's body takes the thread's number twice, then a word for each variable that it uses. The caller
// owns the arguments, so a body ignores those beyond its own.
constexpr int kMaxVariables = 64;
struct Region {
  void (*body)(int32_t*, int32_t*, ...);
  std::array<void*, kMaxVariables> variables;
};

void run(void* data) {
  const Region& region = *static_cast<Region*>(data);
  int32_t thread = omp_get_thread_num();
  std::apply([&](auto... words) { region.body(&thread, &thread, words...); }, region.variables);
}

constexpr int32_t kStatic = 34, kGuided = 36, kScheduleBits = 0xff;

thread_local unsigned next_threads = 0;  // 0: the runtime's default

// Clang counts every loop from 0 in steps of 1, and both ends of a range belong to it.
template <class Index>
void compute_static_range(int32_t schedule, int32_t* is_last, Index* first, Index* last) {
  if ((schedule & kScheduleBits) != kStatic) std::abort();
  const int64_t count = *last + 1, thread = omp_get_thread_num(), threads = omp_get_num_threads();
  const int64_t each = count / threads, extra = count % threads;
  const int64_t start = thread * each + std::min(thread, extra), end = start + each + (thread < extra);
  *is_last = start < end && end == count;
  *first = start, *last = end - 1;
}

// libgomp returns the first range when a loop starts, and Clang requests it afterwards.
thread_local struct {
  long count, first, end;
  bool is_new, has_range;
} loop;

void start_loop(int32_t schedule, long last, long chunk) {
  const auto start = (schedule & kScheduleBits) == kGuided ? GOMP_loop_guided_start : GOMP_loop_dynamic_start;
  loop.count = last + 1, loop.is_new = true;
  loop.has_range = start(0, loop.count, 1, chunk, &loop.first, &loop.end);
}

template <class Index>
int32_t fetch_next_range(int32_t* is_last, Index* first, Index* last) {
  if (!std::exchange(loop.is_new, false)) loop.has_range = GOMP_loop_runtime_next(&loop.first, &loop.end);
  if (!loop.has_range) {
    GOMP_loop_end_nowait();
    return 0;
  }
  *is_last = loop.end == loop.count, *first = loop.first, *last = loop.end - 1;
  return 1;
}

}  // namespace

extern "C" {

int32_t __kmpc_global_thread_num(void*) { return omp_get_thread_num(); }
void __kmpc_push_num_threads(void*, int32_t, int32_t threads) { next_threads = threads; }
void __kmpc_barrier(void*, int32_t) { GOMP_barrier(); }
void __kmpc_for_static_fini(void*, int32_t) {}
void __kmpc_dispatch_deinit(void*, int32_t) {}

void __kmpc_fork_call(void*, int32_t count, decltype(Region::body) body, ...) {
  Region region{body, {}};
  va_list words;
  va_start(words, body);
  for (int i = 0; i < count; ++i) region.variables.at(i) = va_arg(words, void*);
  va_end(words);
  GOMP_parallel(run, &region, std::exchange(next_threads, 0), 0);
}

#define LOOPS(suffix, Index, Step)                                                                          \
  void __kmpc_for_static_init_##suffix(void*, int32_t, int32_t schedule, int32_t* is_last, Index* first,    \
                                       Index* last, Step*, Step, Step) {                                    \
    compute_static_range(schedule, is_last, first, last);                                                              \
  }                                                                                                         \
  void __kmpc_dispatch_init_##suffix(void*, int32_t, int32_t schedule, Index, Index last, Step, Step chunk) { \
    start_loop(schedule, last, chunk);                                                                      \
  }                                                                                                         \
  int32_t __kmpc_dispatch_next_##suffix(void*, int32_t, int32_t* is_last, Index* first, Index* last, Step*) { \
    return fetch_next_range(is_last, first, last);                                                                \
  }

LOOPS(4, int32_t, int32_t)
LOOPS(4u, uint32_t, int32_t)
LOOPS(8, int64_t, int64_t)
LOOPS(8u, uint64_t, int64_t)

}  // extern "C"
