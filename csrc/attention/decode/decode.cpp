#include "attention/decode/direct.h"
#include "attention/forward.h"
#include "attention/forward_pass.h"

namespace fac::FAC_ISA {

RunTask decode_for(const Problem& problem) {
  if constexpr (kBrings<Bf16Pair>) {
    if (DirectProducts<Bf16Pair>::can_run(problem)) return ForwardPass<DirectProducts<Bf16Pair>>::run;
  }
  if constexpr (kBrings<Int16Pair>) {
    if (DirectProducts<Int16Pair>::can_run(problem)) return ForwardPass<DirectProducts<Int16Pair>>::run;
  }
  if constexpr (kBrings<float>) return ForwardPass<DirectProducts<float>>::run;
  return FAC_BASE::decode_for(problem);
}

Index direct_rows(const Problem& problem) { return DirectProducts<float>::can_run(problem) ? kDirectRows : 0; }

}  // namespace fac::FAC_ISA
