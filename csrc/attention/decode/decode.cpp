#include "attention/decode/direct.h"
#include "attention/forward.h"
#include "attention/forward_pass.h"

namespace fac::FAC_ISA {

RunTask decode_for(const Problem& problem) {
#ifdef FAC_BF16_DOT
  if (DirectProducts<uint32_t>::can_run(problem)) return ForwardPass<DirectProducts<uint32_t>>::run;
#endif
#if FAC_BITS > 128
  if (DirectProducts<int32_t>::can_run(problem)) return ForwardPass<DirectProducts<int32_t>>::run;
#endif
  return ForwardPass<DirectProducts<float>>::run;
}

Index direct_rows(const Problem& problem) { return DirectProducts<float>::can_run(problem) ? kDirectRows : 0; }

}  // namespace fac::FAC_ISA
