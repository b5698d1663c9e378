#include "runtime/self_check.h"

#include <cmath>
#include <random>

namespace fac {
namespace {

// Two tiles of keys, and sizes that leave a remainder along every axis.
constexpr Index kTokens = 301, kChannels = 72;

using Values = std::vector<uint16_t>;  // bf16

float widened(uint16_t value) {
  const uint32_t bits = uint32_t{value} << 16;
  return read<float>(&bits);
}

Tensor view_of(Values& values) {
  return {reinterpret_cast<char*>(values.data()),
          true,
          Dtype::bfloat16,
          {1, kTokens, 1, kChannels},
          {0, 2 * kChannels, 0, 2}};
}

Values output_of(const Kernels& kernels) {
  std::minstd_rand random;
  Values q(kTokens * kChannels), k = q, v = q, out = q;
  for (Values* values : {&q, &k, &v}) {
    for (uint16_t& value : *values) value = 0x3f00 | (random() & 0x80ff);  // either sign, and from 1/2 to 2
  }
  Problem problem;
  problem.q = view_of(q), problem.k = view_of(k), problem.v = view_of(v), problem.out = view_of(out);
  problem.sequences = {{0, 0, kTokens, 0, 0, kTokens}};
  problem.softmax_scale = 0.125;
  problem.window_right = 0;
  problem.precision = kBFloat16Precision;
  kernels.forward(problem, 1);
  return out;
}

}  // namespace

bool builds_agree(const Kernels& one, const Kernels& other) {
  const Values a = output_of(one), b = output_of(other);
  return std::equal(a.begin(), a.end(), b.begin(),
                    [](uint16_t x, uint16_t y) { return std::abs(widened(x) - widened(y)) <= 0x1p-6f; });
}

}  // namespace fac
