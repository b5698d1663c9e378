// What each instruction set's build of kernels.cpp offers.
#pragma once

#include "attention/problem.h"
#include "delta_rule/problem.h"

namespace fac {

struct Kernels {
  const char* name;
  void (*forward)(const Problem&, int threads);
  void (*backward)(const Problem&, int threads);
  double (*peak_gflops)(Index precision, int threads);  // of the fastest instruction that keeps so many bits
  double (*read_bandwidth)(int threads);                // GB/s
  void (*delta_rule)(const DeltaProblem&, int threads);
  void (*delta_rule_backward)(const DeltaProblem&, int threads);
  void (*rotate)(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, const Tensor& out,
                 int threads);
};

std::vector<const Kernels*> built_kernels();

// The builds that this processor can run, the best first.
const std::vector<const Kernels*>& supported_kernels();

}  // namespace fac
