// The functions that the builds for the instruction sets define, each in its own namespace.
#pragma once

#include "runtime/tensor.h"

namespace fac {

struct DeltaProblem;
struct Problem;

namespace FAC_ISA {
void forward(const Problem& problem, int threads);
void backward(const Problem& problem, int threads);
double peak_gflops(Index precision, int threads);
double read_bandwidth(int threads);
}  // namespace FAC_ISA

// The build that this one extends, or else itself.
namespace FAC_BASE {
void backward(const Problem& problem, int threads);
}

// The first build of that chain, which alone compiles what uses only fp32.
namespace FAC_ROOT {
void delta_rule(const DeltaProblem& problem, int threads);
void delta_rule_backward(const DeltaProblem& problem, int threads);
void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, const Tensor& out, int threads);
}  // namespace FAC_ROOT

}  // namespace fac
