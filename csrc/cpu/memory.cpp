#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

namespace fastdiff {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuse = false;  // exact, fresh blocks let the sanitizer see every overrun
#else
constexpr bool kReuse = true;
#endif
constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;

struct Block {
  void* data;
  std::size_t bytes;
};

struct Pool {
  std::mutex mutex;
  std::vector<Block> idle;  // the most recently used, and so the warmest, last
  std::size_t idle_bytes = 0, live_bytes = 0, peak_bytes = 0;

  void free_oldest() {
    std::free(idle.front().data);
    idle_bytes -= idle.front().bytes;
    idle.erase(idle.begin());
  }
};

Pool& pool() {
  static Pool* const instance = new Pool;  // never destroyed: arrays may outlive static destructors
  return *instance;
}

bool is_huge(std::size_t bytes) { return kReuse && bytes >= kHugePage / 2; }

Block allocate(std::size_t bytes) {
  const bool huge = is_huge(bytes);
  void* data;
  if (posix_memalign(&data, huge ? kHugePage : kCacheLine, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, bytes};
}

}  // namespace

Buffer::Buffer(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  if (is_huge(bytes)) bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  Pool& p = pool();
  std::lock_guard lock(p.mutex);
  auto best = p.idle.rend();
  for (auto it = p.idle.rbegin(); it != p.idle.rend(); ++it) {
    const bool fits = it->bytes >= bytes && it->bytes <= 2 * bytes;
    if (fits && (best == p.idle.rend() || it->bytes < best->bytes)) best = it;
    if (it->bytes == bytes) break;
  }
  Block block;
  if (best != p.idle.rend()) {
    block = *best;
    p.idle_bytes -= block.bytes;
    p.idle.erase(best.base() - 1);
  } else {
    // A network's sizes are not all alive at once, so it needs somewhat more than its peak.
    const std::size_t live = p.live_bytes + bytes, limit = std::max(p.peak_bytes, live) * 3 / 2 + 32 * kHugePage;
    while (!p.idle.empty() && live + p.idle_bytes > limit) p.free_oldest();
    block = allocate(bytes);
  }
  p.live_bytes += block.bytes;
  p.peak_bytes = std::max(p.peak_bytes, p.live_bytes);
  data_ = block.data;
  bytes_ = block.bytes;
}

Buffer::~Buffer() {
  Pool& p = pool();
  std::lock_guard lock(p.mutex);
  p.live_bytes -= bytes_;
  if (!kReuse) {
    std::free(data_);
    return;
  }
  p.idle.push_back({data_, bytes_});
  p.idle_bytes += bytes_;
}

void release_memory() {
  Pool& p = pool();
  std::lock_guard lock(p.mutex);
  while (!p.idle.empty()) p.free_oldest();
  p.peak_bytes = p.live_bytes;
}

}  // namespace fastdiff
