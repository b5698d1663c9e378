// Chooses the Word in which a task's products run. That depends on the call's types and on the task's own sequence.
#include "attention/forward.h"
#include "attention/prefill/few_keys.h"
#include "attention/prefill/pass.h"

namespace fac::FAC_ISA {

// Multiply-adds for each row, below which FewKeysPass saves more than the 16-bit products would.
constexpr Index kMostFloatWork = 6000;

void prefill(const Problem& problem, const Task& task, const Task* next, float* partials) {
  const Sequence& sequence = problem.sequences[task.sequence];
  const bool short_rows = sequence.seqlen_k * (problem.head_dim() + problem.head_dim_v()) <= kMostFloatWork;
  const bool stays_in_fp32 = short_rows && FewKeysPass<float>::can_run(problem, task);
  if constexpr (kBrings<Bf16Pair> || kTiled<Bf16Pair>) {
    const bool bfloat16 = problem.k.dtype == Dtype::bfloat16 && problem.v.dtype == Dtype::bfloat16;
    if (bfloat16 && !stays_in_fp32) return PrefillPass<Bf16Pair>::run(problem, task, next, partials);
  }
  if constexpr (kBrings<Int16Pair> && kFast<Int16Pair>) {
    // With few queries or keys, rounding takes longer than it saves.
    const bool pays = !stays_in_fp32 && std::min(sequence.seqlen_q * problem.group(), sequence.seqlen_k) >= 64;
    if (pays && problem.precision <= kFloat16Precision &&
        problem.head_dim() + problem.head_dim_v() <= kMostRoundedDepth) {
      return PrefillPass<Int16Pair>::run(problem, task, next, partials);
    }
  }
  if constexpr (kBrings<float>) {
    if (FewKeysPass<float>::can_run(problem, task)) return FewKeysPass<float>::run(problem, task, next);
    return PrefillPass<float>::run(problem, task, next, partials);
  }
  FAC_BASE::prefill(problem, task, next, partials);
}

}  // namespace fac::FAC_ISA
