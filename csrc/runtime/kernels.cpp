// Compiled once for each instruction set. FAC_ISA names the namespace.
#include "runtime/kernels.h"

#include "runtime/entries.h"

#define FAC_NAME(name) FAC_QUOTE(name)

namespace fac::FAC_ISA {

extern const Kernels kernels;
const Kernels kernels{FAC_NAME(FAC_ISA),
                      forward,
                      backward,
                      peak_gflops,
                      read_bandwidth,
                      FAC_ROOT::delta_rule,
                      FAC_ROOT::delta_rule_backward,
                      FAC_ROOT::rotate};

}  // namespace fac::FAC_ISA
