// exp2 and tanh on vectors, to a few units in the last place unless they are asked to be coarse.
#pragma once

#include "simd/vec.h"

namespace fac::FAC_ISA {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Sets each x[i] to value(i), in that order. Several vectors go through a long formula a step at a time, because one
// vector's chain of steps would fill the processor's scheduler with waiting instructions.
template <int Count, class Value>
FAC_INLINE void set_each(Floats (&x)[Count], Value value) {
  FAC_UNROLL
  for (int i = 0; i < Count; ++i) {
    Floats next = value(i);
    if (Count > 1) keep_in_order(next);
    x[i] = next;
  }
}

// Minimax fits of (2^f - 1) / f, the highest power first: for f from -1/2 to 1/2, and for f from 0 to 1.
constexpr float kCentredFit[] = {0.00133335385f, 0.00966624542f, 0.0555050021f, 0.240223513f, 0.693147144f};
constexpr float kCoarseCentredFit[] = {0.05500896f, 0.24221103f, 0.69328293f};
constexpr float kUnitFit[] = {0.00186713021f, 0.00901703002f, 0.0557999133f, 0.24016445f, 0.693151312f};
constexpr float kCoarseUnitFit[] = {0.0770670512f, 0.227644981f, 0.695116789f};

template <int Terms, int Count>
FAC_INLINE void evaluate(const float (&fit)[Terms], const Floats (&f)[Count], Floats (&value)[Count]) {
  set_each(value, [&](int i) FAC_LAMBDA { return f[i] * fit[0] + fit[1]; });
  FAC_UNROLL
  for (int term = 2; term < Terms; ++term)
    set_each(value, [&](int i) FAC_LAMBDA { return value[i] * f[i] + fit[term]; });
}

// Turns x into its fraction f, so that 2^x = power * 2^f.
template <int Count>
FAC_INLINE void split_exp2(Floats (&x)[Count], Floats (&power)[Count]) {
  // Adding this rounds x to an integer, and leaves its biased exponent in the low bits. At -127 those are zero.
  constexpr float kBiased = kRounder + 127;
  set_each(x, [&](int i) FAC_LAMBDA { return maximum(splat(-127.0f), x[i]); });
  set_each(power, [&](int i) FAC_LAMBDA { return x[i] + kBiased; });
  set_each(x, [&](int i) FAC_LAMBDA { return x[i] - (power[i] - kBiased); });
  set_each(power, [&](int i) FAC_LAMBDA { return bits_as<Floats>(bits_as<Words>(power[i]) << 23); });
}

// For x below 127. Exactly 0 from -127 down, -inf included, and exactly 1 at 0. NaN stays NaN.
// Coarse is within 1.1e-4, which is 1/35 of the rounding of a bf16.
template <bool Coarse = false, int Count>
FAC_INLINE void exp2_each(Floats (&x)[Count]) {
  Floats slope[Count];
  if constexpr (kScalesByExponent) {
    Floats fraction[Count];
    set_each(fraction, [&](int i) FAC_LAMBDA { return fraction_of(x[i]); });
    Coarse ? evaluate(kCoarseUnitFit, fraction, slope) : evaluate(kUnitFit, fraction, slope);
    set_each(fraction, [&](int i) FAC_LAMBDA { return fraction[i] * slope[i] + 1.0f; });
    set_each(x, [&](int i) FAC_LAMBDA { return times_exp2(fraction[i], x[i]); });
  } else {
    Floats power[Count];
    split_exp2(x, power);
    Coarse ? evaluate(kCoarseCentredFit, x, slope) : evaluate(kCentredFit, x, slope);
    set_each(x, [&](int i) FAC_LAMBDA { return x[i] * slope[i] + 1.0f; });
    set_each(x, [&](int i) FAC_LAMBDA { return x[i] * power[i]; });
  }
}

FAC_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_each(one);
  return one[0];
}

// Through exp(-2|x|) - 1, which keeps its relative accuracy near zero, where a wide softcap needs it.
FAC_INLINE Floats tanh(Floats x) {
  const Words sign = bits_as<Words>(x) & 0x80000000u;
  Floats fraction[] = {bits_as<Floats>(bits_as<Words>(x) ^ sign) * (-2 * kLog2E)}, power[1], slope[1];
  split_exp2(fraction, power);
  evaluate(kCentredFit, fraction, slope);
  const Floats below_one = fraction[0] * slope[0] * power[0] + (power[0] - 1.0f);
  return bits_as<Floats>(bits_as<Words>(below_one / (-2.0f - below_one)) ^ sign);
}

}  // namespace fac::FAC_ISA
