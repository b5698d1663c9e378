// The functions that each instruction set's build defines. FAC_ISA names its namespace.
#pragma once

#include "runtime/tensor.h"

namespace fac {
struct DeltaProblem;
struct Problem;
}  // namespace fac

namespace fac::FAC_ISA {

void forward(const Problem& problem, int threads);
void backward(const Problem& problem, int threads);
void delta_rule(const DeltaProblem& problem, int threads);
double peak_gflops(bool bfloat16, int threads);
double read_bandwidth(int threads);

}  // namespace fac::FAC_ISA
