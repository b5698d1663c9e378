#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__unix__) || defined(__APPLE__)
#include <pthread.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fac {
namespace {

using GompParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
std::atomic<GompParallel> openmp{nullptr};

// Softmax weights underflow all the time, and some processors take a hundred cycles over a denormal.
struct FlushDenormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

struct Job {
  const Index count;
  void (*const run)(const void*, Index);
  const void* const task;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  static void work(void* address) {
    Job& job = *static_cast<Job*>(address);
    [[maybe_unused]] const FlushDenormals flush;
    try {
      for (Index i; !job.failed && (i = job.next++) < job.count;) job.run(job.task, i);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  }
};

void work_on_new_threads(Job& job, Index threads) {
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (--threads > 0) helpers.emplace_back(Job::work, &job);
  } catch (const std::exception&) {
    // The threads that did start share all the work.
  }
  Job::work(&job);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void share_openmp_pool(void* gomp_parallel) {
  openmp = reinterpret_cast<GompParallel>(gomp_parallel);
#if defined(__unix__) || defined(__APPLE__)
  pthread_atfork(nullptr, nullptr, [] { openmp = nullptr; });  // the child inherits the pool, but not its threads
#endif
}

void parallel_for(Index count, int threads, void (*run)(const void*, Index), const void* task) {
  Job job{count, run, task};
  if (threads <= 1 || count <= 1) {
    Job::work(&job);
  } else if (const GompParallel parallel = openmp) {
    parallel(Job::work, &job, threads, 0);  // always the whole team: resizing it ends and starts threads
  } else {
    work_on_new_threads(job, std::min<Index>(threads, count));
  }
  if (job.error) std::rethrow_exception(job.error);
}

// The nth array that a task takes reuses the nth allocation of the task before it.
struct Scratch::Arena {
  static constexpr std::align_val_t kAlignment{64};
  static constexpr std::size_t kMostKept = 16 << 20;
  struct Free {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };
  struct Block {
    std::unique_ptr<void, Free> memory;
    std::size_t bytes = 0;
  };
  std::vector<Block> blocks;
  std::size_t taken = 0, bytes = 0;
};

Scratch::Scratch()
    : arena_([]() -> Arena& {
        thread_local Arena arena;
        return arena;
      }()) {}

Scratch::~Scratch() {
  arena_.taken = 0;
#ifndef __SANITIZE_ADDRESS__  // which needs every array at its exact size
  if (arena_.bytes <= Arena::kMostKept) return;
#endif
  arena_ = {};
}

void* Scratch::take_bytes(std::size_t bytes) {
  if (arena_.taken == arena_.blocks.size()) arena_.blocks.emplace_back();
  Arena::Block& block = arena_.blocks[arena_.taken++];
  if (block.bytes < bytes) {
    block.memory.reset(operator new(bytes, Arena::kAlignment));
    arena_.bytes += bytes - block.bytes;
    block.bytes = bytes;
  }
  return block.memory.get();
}

}  // namespace fac
