// What the machine can do at best, for the benchmark to compare with.
#include <chrono>
#include <vector>

#include "runtime/entries.h"
#include "runtime/threads.h"
#include "simd/vec.h"

namespace fac::FAC_ISA {

// The shortest of `runs` runs of `task` on every thread at once, in seconds.
inline double best_time(int runs, int threads, const std::function<float(Index)>& task) {
  double best = 1e30;
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(threads, threads, [&](Index i) { [[maybe_unused]] volatile float kept = task(i); });
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

template <class Word>
double multiply_add_gflops(int threads, int per_word) {
  constexpr int kChains = kRegisters == 32 ? 16 : 12;
  constexpr Index kSteps = 1 << 22;
  // The runs are short, and in the first few the threads may still share a core.
  const double seconds = best_time(35, threads, [](Index) {
    volatile Word unknown = 0;
    Floats sums[kChains];
    for (Floats& sum : sums) sum = splat(float(unknown));
    const auto factor = splat(Word(unknown));
    for (Index step = 0; step < kSteps; ++step) {
      FAC_UNROLL
      for (Floats& sum : sums) {
        // Without a fused instruction, the compiler would hoist a product that did not involve the sum.
        sum = kLanes == 4 ? sum * bits_as<Floats>(factor) + bits_as<Floats>(factor) : multiply_add(factor, factor, sum);
      }
    }
    Floats total{};
    FAC_UNROLL
    for (const Floats& sum : sums) total += sum;
    return sum_of(total);
  });
  return 2e-9 * per_word * kLanes * kChains * kSteps * threads / seconds;
}

double peak_gflops([[maybe_unused]] bool bfloat16, int threads) {
#ifdef FAC_BF16_DOT
  if (bfloat16) return multiply_add_gflops<uint32_t>(threads, 2);
#endif
  return multiply_add_gflops<float>(threads, 1);
}

double read_bandwidth(int threads) {
  constexpr Index kStreams = 4;
  const Index stream = round_down((Index(1) << 27) / threads / kStreams, kLanes);
  const std::vector<float> memory(threads * kStreams * stream, 1.0f);
  const double seconds = best_time(7, threads, [&](Index thread) {
    const float* share = memory.data() + thread * kStreams * stream;
    Floats sums[kStreams] = {};
    for (Index i = 0; i < stream; i += kLanes) {
      FAC_UNROLL
      for (Index s = 0; s < kStreams; ++s) sums[s] += load(share + s * stream + i);
    }
    return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  });
  return 4e-9 * memory.size() / seconds;
}

}  // namespace fac::FAC_ISA
