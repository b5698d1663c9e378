// Rounding rows of floats to int16, so that the dot-product instructions can multiply them.
//
// A row becomes integers times a step of its own. An int32 sum cannot overflow if the lengths of its two vectors,
// counted in steps, multiply to less than 2^31. That leaves enough digits for results in bf16, and too few for fp16.
#pragma once

#include <limits>

#include "simd/pairs.h"

namespace fac::FAC_ISA {

constexpr float kMostLength = 46000, kMostElement = 32000;  // in steps, with room for the rounding itself
constexpr Index kMostRoundedDepth = 1 << 16;

// The relative error, as a root mean square, that one rounding may add. It is that of rounding the result to bf16.
constexpr float kAllowedError = 0.425f / 256;

// A channel that is far smaller than the others loses its digits to their step. Summed over tokens, this is negative
// for such a channel.
FAC_INLINE Floats margin_of(Floats exact, Floats error) {
  return exact * exact * (kAllowedError * kAllowedError) - error * error;
}

FAC_INLINE Floats magnitude_of(Floats x) { return Floats(Words(x) & 0x7fffffff); }

FAC_INLINE Floats square_root(Floats x) {
  FAC_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

FAC_INLINE Floats nearest_integer(Floats x) { return x + kRounder - kRounder; }

// With a power of two as its step, a bf16 of at least 2^7 steps is exact.
FAC_INLINE Floats next_power_of_two(Floats x) { return Floats((Words(x) + 0x7fffff) & 0x7f800000); }

// Up to kLanes rows of `floats` values each, which is a multiple of 2 * kLanes. Lane i of a result belongs to row i.
struct RowGroup {
  const float* data;
  Index count, floats;

  FAC_INLINE const float* row(Index i) const { return data + i * floats; }

  // Folds term(i, x) over the vectors x of each row i, starting from zero.
  template <class Term, class Combine>
  FAC_INLINE Floats fold_rows(Term term, Combine combine) const {
    Floats folded[kLanes];
    for (Index i = 0; i < kLanes; ++i) {
      Floats even{}, odd{};
      for (Index c = 0; i < count && c < floats; c += 2 * kLanes) {
        even = combine(even, term(i, load(row(i) + c)));
        odd = combine(odd, term(i, load(row(i) + c + kLanes)));
      }
      folded[i] = combine(even, odd);
    }
    return fold_each(folded, combine);
  }

  // NaN if the row has one: as integers, those are the largest of all.
  FAC_INLINE Floats largest() const {
    return fold_rows([](Index, Floats x) FAC_LAMBDA { return magnitude_of(x); },
                     [](Floats a, Floats b) FAC_LAMBDA { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); });
  }

  FAC_INLINE Floats squares() const {
    return fold_rows([](Index, Floats x) FAC_LAMBDA { return x * x; }, kAdd);
  }
};

// A product of two rounded rows is off by about this many times their steps: each element errs by 12^-1/2 of a step.
constexpr float kProductError = kMostLength * 0.408f;

// The limit on the steps of a query and a key, times the softmax scale. A score's error is relative in its weight.
constexpr float kMostScoreStep = 1.25f * kAllowedError / kProductError;

// Rounds rows whose dot products with each other are wanted, into out[i]. Returns their steps, which are infinite
// unless the rows' lengths are finite. If `margins` is given, each channel's margin_of is added to it.
inline Floats round_rows(const RowGroup& rows, bool powers_of_two, Int16Pair* const* out, float* margins = nullptr) {
  constexpr float kInfinite = std::numeric_limits<float>::infinity();
  const Floats squares = rows.squares() + 0x1p-90f;  // what has underflowed is far below the least step
  Floats steps = maximum(square_root(squares) * (1 / kMostLength), rows.largest() * (1 / kMostElement));
  if (powers_of_two) steps = next_power_of_two(steps);
  const Floats inverses = 1 / steps;
  for (Index i = 0; i < rows.count; ++i) {
    const float *row = rows.row(i), step = steps[i], inverse = inverses[i];
    Int16Pair* pairs = out[i];
    for (Index c = 0, floats = rows.floats; c < floats; c += 2 * kLanes, pairs += kLanes) {
      store(pairs, to_pairs<Int16Pair>(load(row + c) * inverse, load(row + c + kLanes) * inverse));
    }
    for (Index c = 0, floats = margins ? rows.floats : 0; c < floats; c += kLanes) {
      const Floats x = load(row + c);
      store(margins + c, load(margins + c) + margin_of(x, x - nearest_integer(x * inverse) * step));
    }
  }
  return squares < kInfinite ? steps : kInfinite;
}

}  // namespace fac::FAC_ISA
