// A work-stealing job queue, for threads of unequal speed, as when one shares its core.
#pragma once

#include "memory.h"
#include "simd.h"

namespace fastdiff::ISA {

// Each thread owns a contiguous range of jobs, the same in every layer. It then steals from the other ranges.
class JobQueue {
 public:
  JobQueue(Index jobs, int threads) : jobs_(jobs), threads_(threads), cursors_(sizeof(Index) * kLine * threads) {
    for (int owner = 0; owner < threads; ++owner) *cursor(owner) = start(owner);
  }

  // Every thread calls this. Between them, they call job(i) once for each i.
  template <class Job>
  INLINE void drain(Job job) const {
    for (int offset = 0; offset < threads_; ++offset) {
      const int owner = (thread_index() + offset) % threads_;
      for (Index i; (i = __atomic_fetch_add(cursor(owner), 1, __ATOMIC_RELAXED)) < start(owner + 1);) job(i);
    }
  }

 private:
  Index start(int owner) const { return jobs_ * owner / threads_; }
  Index* cursor(int owner) const { return cursors_.as<Index>() + owner * kLine; }

  const Index jobs_;
  const int threads_;
  const Buffer cursors_;
};

}  // namespace fastdiff::ISA
