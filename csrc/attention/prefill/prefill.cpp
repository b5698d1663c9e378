// Chooses the Word in which a task's products run. That depends on the call's types and on the task's own sequence.
#include "attention/forward.h"
#include "attention/prefill/pass.h"

namespace fac::FAC_ISA {

bool prefill(const Problem& problem, const Task& task, const Task* next, float* partials) {
  const Sequence& sequence = problem.sequences[task.sequence];
  if constexpr (kBrings<Bf16Pair> || kTiled<Bf16Pair>) {
    const bool bfloat16 = problem.k.dtype == Dtype::bfloat16 && problem.v.dtype == Dtype::bfloat16;
    if (bfloat16) return PrefillPass<Bf16Pair>::run(problem, task, next, partials);
  }
  if constexpr (kBrings<Int16Pair> && kFast<Int16Pair>) {
    // With few queries or keys, rounding takes longer than it saves.
    const bool pays = std::min(sequence.seqlen_q * problem.group(), sequence.seqlen_k) >= 64;
    if (pays && problem.precision <= kBFloat16Precision &&
        problem.head_dim() + problem.head_dim_v() <= kMostRoundedDepth) {
      return PrefillPass<Int16Pair>::run(problem, task, next, partials);
    }
  }
  if constexpr (kBrings<float>) return PrefillPass<float>::run(problem, task, next, partials);
  return FAC_BASE::prefill(problem, task, next, partials);
}

}  // namespace fac::FAC_ISA
