#include "attention/forward.h"
#include "attention/forward_pass.h"
#include "attention/prefill/packed.h"
#include "attention/prefill/rounded.h"

namespace fac::FAC_ISA {

RunTask prefill_for(const Problem& problem) {
#ifdef FAC_BF16_DOT
  if (problem.k.dtype == Dtype::bfloat16 && problem.v.dtype == Dtype::bfloat16)
    return ForwardPass<PackedProducts<uint32_t>>::run;
#endif
#if FAC_BITS == 256
  if (RoundedProducts::can_run(problem)) return ForwardPass<RoundedProducts>::run;
#endif
  return ForwardPass<PackedProducts<float>>::run;
}

}  // namespace fac::FAC_ISA
