#include "runtime/threads.h"

#include <atomic>
#include <exception>

#include "runtime/pool.h"

#ifndef _WIN32
#include <pthread.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fac {
namespace {

std::atomic<TorchParallelFor> torch_pool{nullptr};
std::atomic<GompParallel> openmp_pool{nullptr};

#ifndef _WIN32
// A forked child inherits the pools, but not their threads.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  share_pool(nullptr, nullptr);
  abandon_pool();
});
#endif

// Softmax weights underflow all the time, and some processors take a hundred cycles over a denormal.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#elif defined(__aarch64__)
  uint64_t saved;
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    set(saved | 1 << 24);  // FZ, which leaves fp16 alone
  }
  ~FlushDenormals() { set(saved); }
  static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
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

}  // namespace

void share_pool(TorchParallelFor torch_parallel_for, GompParallel gomp_parallel) {
  torch_pool = torch_parallel_for;
  openmp_pool = gomp_parallel;
}

bool shares_pool() { return torch_pool || openmp_pool; }

void parallel_for(Index count, int threads, void (*run)(const void*, Index), const void* task) {
  Job job{count, run, task};
  if (threads <= 1 || count <= 1) {
    Job::work(&job);
  } else if (const TorchParallelFor parallel = torch_pool) {
    const auto work = [](int64_t, int64_t, void* job) { Job::work(job); };
    if (parallel(0, threads, 1, work, &job) != 0) Job::work(&job);  // PyTorch could not start its threads
  } else if (const GompParallel parallel = openmp_pool) {
    parallel(Job::work, &job, threads, 0);  // always the whole team: resizing it ends and starts threads
  } else {
    run_on_pool(Job::work, &job, std::min<Index>(threads, count));
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fac
