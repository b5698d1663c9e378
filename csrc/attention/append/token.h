// One token on its way into a cache. This is the twin of rotary.py and quantization.py, and gives the same bits,
// except that it rounds float64 rotary tables to fp32 first.
#pragma once

#include <cmath>

#include "attention/problem.h"
#include "matmul/rounding.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"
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

// The lanes of two vectors of pairs that hold each pair's first or second channel, and the way back.
template <int Side>
constexpr int unzipped(int lane) {
  return 2 * lane + Side;
}
template <int Half>
constexpr int zipped(int lane) {
  return lane % 2 * kLanes + (Half * kLanes + lane) / 2;
}

class Token {
 public:
  Token(const Tensor& source, Scratch& scratch)
      : source_(source),
        heads_(source.shape[2]),
        channels_(source.shape[3]),
        floats_(round_up(channels_, kLanes)),
        values_(scratch.take<float>(heads_ * floats_ + 2 * kLanes)),  // `rotate` reads past a row
        first_(scratch.take<float>(floats_)),
        second_(scratch.take<float>(floats_)) {}

  void load_from(Slot slot) {
    for (Index head = 0; head < heads_; ++head)
      load_row(source_, source_.at(slot.row, slot.token, head), channels_, row(head));
  }

  // The tables are (1, rows, positions, angles).
  void rotate(const Tensor& cos, const Tensor& sin, Slot position, bool interleaved) {
    const Index angles = cos.shape[3];
    load_row(cos, cos.at(0, position.row, position.token), angles, first_);
    load_row(sin, sin.at(0, position.row, position.token), angles, second_);
    for (Index i = 0; i < angles; i += kLanes) {
      const Floats c = load(first_ + i), s = load(second_ + i);
      const Ints turns = lane_numbers() < int32_t(angles - i);
      const auto turn = [&](Floats a, Floats b) FAC_LAMBDA {
        return Pair{turns ? a * c - b * s : a, turns ? a * s + b * c : b};
      };
      for (float *x = values_, *const end = row(heads_); x < end; x += floats_) {
        if (interleaved) {
          const Floats low = load(x + 2 * i), high = load(x + 2 * i + kLanes);
          const auto [a, b] = turn(shuffle<unzipped<0>>(low, high), shuffle<unzipped<1>>(low, high));
          store(x + 2 * i, shuffle<zipped<0>>(a, b)), store(x + 2 * i + kLanes, shuffle<zipped<1>>(a, b));
        } else {
          const auto [a, b] = turn(load(x + i), load(x + i + angles));
          store(x + i, a), store(x + i + angles, b);  // in this order, since a's idle lanes may lie on b
        }
      }
    }
  }

  void round_to_source_type() {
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
        const Floats x = load(row(head) + c), exact = x / divisor;
        const Floats clamped = exact < lowest ? lowest : exact > highest ? highest : exact;
        const Floats steps = divisor != 0 ? clamped - (x - x) : 0;  // infinity becomes NaN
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
  struct Pair {
    Floats a, b;
  };

  float* row(Index head) const { return values_ + head * floats_; }

  const Tensor& source_;
  const Index heads_, channels_, floats_;
  float *const values_, *const first_, *const second_;  // the last two are working rows
};

// Calls body(token, n) for each n below `count`, with a Token for x.
template <class Body>
void for_each_token(const Tensor& x, Index count, int threads, Body body) {
  constexpr Index kValuesPerTask = 1 << 14;
  const Index step = ceil_div(kValuesPerTask, x.shape[2] * x.shape[3]);
  parallel_for(ceil_div(count, step), threads, [&](Index task) {
    Scratch scratch;
    Token token(x, scratch);
    for (Index n = task * step; n < std::min(count, (task + 1) * step); ++n) body(token, n);
  });
}

}  // namespace fac::FAC_ISA
