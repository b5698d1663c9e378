// exp2 and tanh on vectors, to a few units in the last place.
#pragma once

#include "vec.h"

namespace fac::FAC_ISA {

constexpr float kLog2E = 1.44269504088896341f;
constexpr double kLn2 = 0.693147180559945309;

// 2^x = power * (1 + fraction * slope)
struct Exp2Parts {
  Floats power, fraction, slope;
};

FAC_INLINE Exp2Parts exp2_parts(Floats x) {
  // Adding this rounds x to an integer, and leaves its biased exponent in the low bits. At -127 those are zero.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = maximum(splat(-127.0f), x);
  const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
  // A minimax fit of (2^f - 1) / f on [-1/2, 1/2].
  const Floats slope =
      (((f * 0.00133335385f + 0.00966624542f) * f + 0.0555050021f) * f + 0.240223513f) * f + 0.693147144f;
  return {bits_as<Floats>(bits_as<Words>(rounded) << 23), f, slope};
}

// For x below 127. Exactly 0 from -127 down, -inf included, and exactly 1 at 0. NaN stays NaN.
FAC_INLINE Floats exp2(Floats x) {
  const Exp2Parts parts = exp2_parts(x);
  return (parts.fraction * parts.slope + 1.0f) * parts.power;
}

// Through exp(-2|x|) - 1, which keeps its relative accuracy near zero, where a wide softcap needs it.
FAC_INLINE Floats tanh(Floats x) {
  const Words sign = bits_as<Words>(x) & 0x80000000u;
  const Exp2Parts parts = exp2_parts(bits_as<Floats>(bits_as<Words>(x) ^ sign) * (-2 * kLog2E));
  const Floats below_one = parts.fraction * parts.slope * parts.power + (parts.power - 1.0f);
  return bits_as<Floats>(bits_as<Words>(below_one / (-2.0f - below_one)) ^ sign);
}

}  // namespace fac::FAC_ISA
