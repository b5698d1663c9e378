// Running tasks on several threads.
#pragma once

#include "runtime/tensor.h"

namespace fac {

// Calls task(0) to task(count - 1), handing them out in order, and then rethrows the first exception.
// Denormals count as zero inside a task.
void parallel_for(Index count, int threads, void (*run)(const void* task, Index), const void* task);

template <class Task>
FAC_INLINE void parallel_for(Index count, int threads, const Task& task) {
  parallel_for(
      count, threads, [](const void* task, Index i) { (*static_cast<const Task*>(task))(i); }, &task);
}

using TorchParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*),
                                     void*);
using GompParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);

// Run on PyTorch's threads, which would otherwise spin on the cores that ours need. The first way in that is not null
// serves. With neither, and after a fork, the pool in pool.h does.
void share_pool(TorchParallelFor torch_parallel_for, GompParallel gomp_parallel);
bool shares_pool();

}  // namespace fac
