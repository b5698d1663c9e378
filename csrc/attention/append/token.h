// One token on its way into a cache. This is the twin of rotary.py and quantization.py, and gives the same bits,
// except that it rounds float64 rotary tables to fp32 first.
#pragma once

#include <cmath>

#include "attention/problem.h"
#include "matmul/rounding.h"
#include "runtime/scratch.h"
#include "simd/formats.h"

namespace fac::FAC_ISA {

struct Limits {
  float lowest, highest;
};

constexpr Limits limits_of(Dtype stored) {
  return stored == Dtype::int8 ? Limits{-128, 127} : stored == Dtype::int32 ? Limits{-8, 7} : Limits{-448, 448};
}

// e4m3fn, for x within its range.
FAC_INLINE Words to_float8(Floats x) {
  const Words bits = bits_as<Words>(x), magnitude = bits & 0x7fffffff;
  // Adding 2^14 makes the hardware round a subnormal to a multiple of 2^-9.
  const Words small = bits_as<Words>(bits_as<Floats>(magnitude) + 0x1p14f) - (141u << 23);
  const Words normal = (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  return (x == x ? magnitude < 121u << 23 ? small : normal : 0x7f) | (bits >> 24 & 0x80);
}

// Rounds to nearest even, and NaN to zero.
FAC_INLINE Words to_integers(Floats x) { return x == x ? bits_as<Words>(x + kRounder) : 0; }

class Token {
 public:
  Token(const Tensor& source, Scratch& scratch)
      : source_(source),
        heads_(source.shape[2]),
        channels_(source.shape[3]),
        floats_(round_up(channels_, kLanes)),
        values_(scratch.take<float>(heads_ * floats_)),
        first_(scratch.take<float>(floats_)),
        second_(scratch.take<float>(floats_)) {}

  void load_from(Slot slot) {
    for (Index head = 0; head < heads_; ++head)
      load_row(source_, source_.at(slot.row, slot.token, head), channels_, row(head));
  }

  // The result is rounded to the source's type.
  void rotate(const Problem& problem, Index position) {
    const Index angles = problem.rotary_cos.shape[3];
    const Index step = problem.rotary_interleaved ? 2 : 1, apart = problem.rotary_interleaved ? 1 : angles;
    float *const cos = first_, *const sin = second_;
    load_row(problem.rotary_cos, problem.rotary_cos.at(0, 0, position), angles, cos);
    load_row(problem.rotary_sin, problem.rotary_sin.at(0, 0, position), angles, sin);
    for (Index head = 0; head < heads_; ++head) {
      float* x = row(head);
      for (Index i = 0; i < angles; ++i, x += step) {
        const float a = x[0], b = x[apart];
        x[0] = a * cos[i] - b * sin[i];
        x[apart] = a * sin[i] + b * cos[i];
      }
    }
    with_float_format(source_.dtype, [&](auto format) {
      for (float* x = values_; x < row(heads_); x += kLanes) {
        const auto narrow = format.narrow(load(x));
        store(x, format.load(reinterpret_cast<const char*>(&narrow), 0));
      }
    });
  }

  // Here and below, `to` has contiguous rows.
  void store_in(const Tensor& to, Slot slot) const {
    for (Index head = 0; head < heads_; ++head)
      store_row(to, to.at(slot.row, slot.token, head), channels_, row(head), 1);
  }

  // Writes the scales that map the largest magnitudes to the top of the stored format. A NaN counts as infinite.
  void fit_scales(const Tensor& to, Slot slot, Dtype stored) {
    const Index sharing = heads_ / to.shape[2], count = to.shape[3];
    for (Index head = 0; head < heads_; head += sharing) {
      Floats overall{};
      for (Index c = 0; c < floats_; c += kLanes) {
        Floats largest{};
        for (Index other = head; other < head + sharing; ++other) {
          const Floats magnitude = magnitude_of(load(row(other) + c));
          largest = maximum(magnitude < HUGE_VALF ? magnitude : HUGE_VALF, largest);
        }
        store(first_ + c, largest);
        overall = maximum(overall, largest);
      }
      if (count == 1) first_[0] = fold(overall, kMaximum);
      const float lift = to.dtype == Dtype::float16 ? 0x1p-25f : 0;  // rounds a tiny scale up, and never to zero
      for (Index c = 0; c < count; ++c) first_[c] = (first_[c] > 0 ? first_[c] / limits_of(stored).highest : 1) + lift;
      char* const address = to.at(slot.row, slot.token, head);
      if (to.dtype != Dtype::float64) store_row(to, address, count, first_, 1);
      for (Index c = 0; to.dtype == Dtype::float64 && c < count; ++c) store(address + 8 * c, double(first_[c]));
    }
  }

  void quantize_into(const Tensor& to, Slot slot, const Tensor& scale, Slot scale_slot) {
    const auto [lowest, highest] = limits_of(to.dtype);
    uint8_t* const codes = reinterpret_cast<uint8_t*>(second_);
    for (Index head = 0; head < heads_; ++head) {
      const char* const scales = scale.at(scale_slot.row, scale_slot.token, head);
      const Floats shared = splat(load_scalar(scale, scales));
      if (scale.stride[3]) load_row(scale, scales, channels_, first_);
      for (Index c = 0; c < floats_; c += kLanes) {
        const Floats divisor = scale.stride[3] ? load(first_ + c) : shared;
        const Floats exact = divisor != 0 ? load(row(head) + c) / divisor : 0;
        const Floats steps = exact < lowest ? lowest : exact > highest ? highest : exact;
        store(codes + c,
              __builtin_convertvector(to.dtype == Dtype::uint8 ? to_float8(steps) : to_integers(steps), Bytes));
      }
      char* const out = to.at(slot.row, slot.token, head);
      if (to.dtype != Dtype::int32) std::memcpy(out, codes, channels_);
      for (Index c = 0; to.dtype == Dtype::int32 && c < channels_; c += 2)
        out[c / 2] = (codes[c] & 15) | codes[c + 1] << 4;
    }
  }

 private:
  float* row(Index head) const { return values_ + head * floats_; }

  const Tensor& source_;
  const Index heads_, channels_, floats_;
  float *const values_, *const first_, *const second_;  // the last two are working rows
};

}  // namespace fac::FAC_ISA
