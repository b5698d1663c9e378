#include "attention/forward.h"
#include "attention/forward_pass.h"
#include "attention/prefill/packed.h"
#include "attention/prefill/rounded.h"

namespace fac::FAC_ISA {

RunTask prefill_for(const Problem& problem) {
  if constexpr (kBrings<Bf16Pair>) {
    if (problem.k.dtype == Dtype::bfloat16 && problem.v.dtype == Dtype::bfloat16)
      return ForwardPass<PackedProducts<Bf16Pair>>::run;
  }
  if constexpr (kBrings<Int16Pair> && kFast<Int16Pair>) {
    if (RoundedProducts::can_run(problem)) return ForwardPass<RoundedProducts>::run;
  }
  if constexpr (kBrings<float>) return ForwardPass<PackedProducts<float>>::run;
  return FAC_BASE::prefill_for(problem);
}

}  // namespace fac::FAC_ISA
