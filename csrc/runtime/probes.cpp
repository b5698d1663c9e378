// What the machine can do at best, for the benchmark to compare with.
#include <chrono>
#include <vector>

#include "attention/problem.h"
#include "matmul/matmul.h"
#include "runtime/entries.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

// The shortest of `runs` runs of `task` on every thread at once, in seconds.
template <class Task>
double best_time(int runs, int threads, Task task) {
  double best = 1e30;
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(threads, threads, [&](Index i) { [[maybe_unused]] volatile float kept = task(i); });
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// The products' own inner loop, on operands that stay in L1.
template <class Word>
double gflops(int threads) {
  constexpr Index kSteps = 1 << 21;
  // The runs are short, and in the first few the threads may still share a core.
  const double seconds = best_time(25, threads, [](Index) {
    alignas(64) Word operands[kTileRows + kPanel] = {};
    Sums<Word> sums[kTileRows][kTileVectors] = {}, total{};
    for (Index step = 0; step < kSteps; ++step) {
      asm volatile("" : : "r"(operands) : "memory");  // they might have changed
      add_outer_product(
          sums, [&](int i) FAC_LAMBDA { return broadcast(operands + kPanel + i); },
          [&](int j) FAC_LAMBDA { return load(operands + j * kLanes); });
    }
    FAC_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      FAC_UNROLL
      for (int j = 0; j < kTileVectors; ++j) total += sums[i][j];
    }
    return float(fold(total, kAdd));
  });
  return 2e-9 * kPerWord<Word> * kTileRows * kPanel * kSteps * threads / seconds;
}

template <class Word>
double block_gflops(int threads) {
  constexpr Index kSteps = 1 << 20, kBlocks = 16;
  const double seconds = best_time(25, threads, [](Index) {
    alignas(64) Word operands[4 * kLanes] = {};
    Floats sums[kBlocks] = {}, total{};
    for (Index step = 0; step < kSteps; ++step) {
      asm volatile("" : : "r"(operands) : "memory");
      FAC_UNROLL
      for (int i = 0; i < kBlocks; ++i)
        sums[i] = multiply_add_block(load(operands + i / 4 * kLanes), load(operands + i % 4 * kLanes), sums[i]);
    }
    FAC_UNROLL
    for (int i = 0; i < kBlocks; ++i) total += sums[i];
    return sum_of(total);
  });
  return 8e-9 * kLanes * kBlocks * kSteps * threads / seconds;
}

template <class Registers>
double tile_gflops(int threads) {
  constexpr Index kDepth = 64, kSteps = 1 << 15;
  const double seconds = best_time(25, threads, [](Index) {
    const Registers registers;
    alignas(64) const Bf16Pair operand[32 * kDepth] = {};
    alignas(64) float sums[32 * 32];
    for (Index step = 0; step < kSteps; ++step)
      Registers::template multiply<2, 2>(kDepth, operand, kDepth, operand, 32, sums, 32);
    return sums[0];
  });
  return 4e-9 * 32 * 32 * kDepth * kSteps * threads / seconds;
}

double peak_gflops(Index precision, int threads) {
  double best = gflops<float>(threads);
  if (precision > kBFloat16Precision) return best;
  if constexpr (kFast<Int16Pair>) best = std::max(best, gflops<Int16Pair>(threads));
  if constexpr (kFast<Bf16Pair>) best = std::max(best, gflops<Bf16Pair>(threads));
  if constexpr (kMultipliesBlocks<Bf16Pair>) best = std::max(best, block_gflops<Bf16Pair>(threads));
  if constexpr (kTiled<Bf16Pair>) best = std::max(best, tile_gflops<TileRegisters>(threads));
  return best;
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
