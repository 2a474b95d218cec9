// Reused memory. A fresh mapping costs a page fault every 4 KiB, which takes as long as the convolution
// that fills it.
#pragma once

#include <cstddef>

namespace fastdiff {

// A block from the process's pool, aligned to a cache line. It returns to the pool on destruction.
class Buffer {
 public:
  explicit Buffer(std::size_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class T = float>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  std::size_t bytes_;
};

// Give the pool's idle blocks back to the system.
void release_memory();

}  // namespace fastdiff
