// Lets a build that has never run natively prove itself on the user's processor.
#pragma once

#include "runtime/kernels.h"

namespace fac {

// Whether both give the same output, within bf16's rounding, for one small causal prefill.
bool builds_agree(const Kernels& one, const Kernels& other);

}  // namespace fac
