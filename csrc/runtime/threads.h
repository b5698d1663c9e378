// Running tasks on several threads, and each thread's working memory.
#pragma once

#include "runtime/tensor.h"

namespace fac {

// Calls task(0) to task(count - 1), handing them out in order, and then rethrows the first exception.
// On x86, denormals count as zero inside a task.
void parallel_for(Index count, int threads, void (*run)(const void* task, Index), const void* task);

template <class Task>
FAC_INLINE void parallel_for(Index count, int threads, const Task& task) {
  parallel_for(
      count, threads, [](const void* task, Index i) { (*static_cast<const Task*>(task))(i); }, &task);
}

// Run on the OpenMP pool that PyTorch has loaded, given the address of its GOMP_parallel. A pool of our own would
// compete with that one's spinning threads. Without it, and after a fork, each call starts threads of its own.
void share_openmp_pool(void* gomp_parallel);

// Uninitialised, 64-byte aligned arrays that last as long as this object. A thread may have one Scratch at a time.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  template <class T>
  FAC_INLINE T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t bytes);
  struct Arena;
  Arena& arena_;
};

}  // namespace fac
