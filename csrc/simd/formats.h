// Reading and writing the stored types as vectors of fp32.
#pragma once

#include <algorithm>

#include "simd/vec.h"

namespace fac::FAC_ISA {

// A format's `load` reads channels c to c + kLanes of a row, for c at the start of a byte.

struct Float32 {
  using Word = float;
  static constexpr int kBits = 32;
  static FAC_INLINE Floats load(const char* row, Index c) { return read<Floats>(row + 4 * c); }
  static FAC_INLINE Floats narrow(Floats x) { return x; }
};

struct Float64 {
  static constexpr int kBits = 64;
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  static FAC_INLINE Floats load(const char* row, Index c) {
    Doubles x;
    std::memcpy(&x, row + 8 * c, sizeof x);
    return __builtin_convertvector(x, Floats);
  }
};

struct BFloat16 {
  using Word = float;
  using Pair = Bf16Pair;
  static constexpr int kBits = 16;
  static FAC_INLINE Floats load(const char* row, Index c) { return load_bfloat16(row + 2 * c); }
  static FAC_INLINE Halves narrow(Floats x) {
    const Words bits = bits_as<Words>(x), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? nearest_even : 0x7fc0, Halves);
  }
};

struct Float16 {
  using Word = float;
  static constexpr int kBits = 16;
  static FAC_INLINE Floats load(const char* row, Index c) { return from_float16(read<Halves>(row + 2 * c)); }
  static FAC_INLINE Halves narrow(Floats x) { return to_float16(x); }
};

struct Int8 {
  using Word = float;
  static constexpr int kBits = 8;
  static FAC_INLINE Floats load(const char* row, Index c) { return to_floats(load_int8_as_ints(row + c)); }
};

struct Int4 {
  using Word = float;
  static constexpr int kBits = 4;
  static FAC_INLINE Floats load(const char* row, Index c) {
    Words words;
    if constexpr (kLanes == 4) {
      words = splat(uint32_t{read<uint16_t>(row + (c >> 1))});
    } else if constexpr (kLanes == 8) {
      words = splat(read<uint32_t>(row + (c >> 1)));
    } else {
      words = lane_numbers() < 8 ? splat(read<uint32_t>(row + (c >> 1))) : splat(read<uint32_t>(row + (c >> 1) + 4));
    }
    const Words to_top = bits_as<Words>(ints_from([](int lane) { return 28 - lane % 8 * 4; }));
    return to_floats(bits_as<Ints>(words << to_top) >> 28);
  }
};

// e4m3fn. Moved into fp16's fields, its bits stand for 1/256 of its value, subnormals included.
struct Float8 {
  using Word = float;
  static constexpr int kBits = 8;
  static FAC_INLINE Floats load(const char* row, Index c) {
    // The shift copies the sign into the exponent's top bit. Adding 0x80 carries into that bit only for NaN.
    const Halves shifted = load_int8_as_halves(row + c) << 7;
    return from_float16(shifted ^ ((shifted + 0x80) & 0x4000));
  }
};

// What a format's loaded values must still be multiplied by.
template <class Format>
constexpr float kUnit = std::is_same_v<Format, Float8> ? 256 : 1;

// Calls body(Format()) for a type in which keys can be stored.
template <class Body>
FAC_INLINE void with_format(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::bfloat16:
      return body(BFloat16());
    case Dtype::float16:
      return body(Float16());
    case Dtype::int8:
      return body(Int8());
    case Dtype::int32:
      return body(Int4());
    case Dtype::uint8:
      return body(Float8());
    default:
      return body(Float32());
  }
}

// The same for the type of an output.
template <class Body>
FAC_INLINE void with_float_format(Dtype dtype, Body body) {
  dtype == Dtype::bfloat16 ? body(BFloat16()) : dtype == Dtype::float16 ? body(Float16()) : body(Float32());
}

template <class Format>
constexpr Index kElementBytes = Format::kBits == 4 ? 4 : Format::kBits / 8;

inline Index element_bytes(Dtype dtype) {
  Index bytes = 0;
  with_format(dtype, [&](auto format) { bytes = kElementBytes<decltype(format)>; });
  return bytes;
}

template <class Format>
__attribute__((noinline)) void load_row_slowly(const char* row, Index stride, Index channels, float* out) {
  constexpr Index kBytes = kElementBytes<Format>;
  constexpr Index kPerElement = kBytes * 8 / Format::kBits;
  for (Index c = 0; c < channels; c += kLanes) {
    char gathered[8 * kLanes] = {};
    const Index first = c / kPerElement, end = ceil_div(std::min<Index>(c + kLanes, channels), kPerElement);
    for (Index i = first; i < end; ++i) std::memcpy(gathered + (i - first) * kBytes, row + i * stride, kBytes);
    store(out + c, Format::load(gathered, c % kPerElement) * kUnit<Format>);
  }
}

template <class Format>
FAC_INLINE void load_row_as(const char* row, Index stride, Index channels, float* out) {
  const Index last = channels - kLanes;
  if (stride != kElementBytes<Format> || last < 0 || last * Format::kBits % 8) {
    return load_row_slowly<Format>(row, stride, channels, out);
  }
  Index c = 0;
  for (; c < last; c += kLanes) {
    const Floats x = Format::load(row, c) * kUnit<Format>;
    keep_in_order(x);  // or the compiler would call memcpy
    store(out + c, x);
  }
  // The last vector ends with the row, and so may overlap the one before it.
  store(out + c, Floats{});
  store(out + last, Format::load(row, last) * kUnit<Format>);
}

// Reads `channels` values along x's last axis, whatever its stride. Zeros fill the last vector.
inline void load_row(const Tensor& x, const char* row, Index channels, float* out) {
  if (x.dtype == Dtype::float64) return load_row_as<Float64>(row, x.stride[3], channels, out);
  with_format(x.dtype, [&](auto format) { load_row_as<decltype(format)>(row, x.stride[3], channels, out); });
}

FAC_INLINE float load_scalar(const Tensor& x, const char* address) {
  if (x.dtype == Dtype::float32) return read<float>(address);
  if (x.dtype == Dtype::float64) return read<double>(address);
  if (x.dtype == Dtype::bfloat16) return bits_as<float>(uint32_t{read<uint16_t>(address)} << 16);
  return from_float16(Halves{read<uint16_t>(address)})[0];
}

template <class Format>
FAC_INLINE void store_row_as(char* row, Index channels, const float* values, float factor) {
  constexpr Index kBytes = kElementBytes<Format>;
  const auto narrowed = [&](Index c) FAC_LAMBDA { return Format::narrow(load(values + c) * factor); };
  if constexpr (std::is_same_v<Format, BFloat16> && kFused<Bf16Pair>) {
    if (const Index last = channels - 2 * kLanes; last >= 0) {
      const auto store_pairs = [&](Index c) FAC_LAMBDA {
        store(row + 2 * c,
              round_to(typename Format::Pair(), load(values + c) * factor, load(values + c + kLanes) * factor));
      };
      for (Index c = 0; c < last; c += 2 * kLanes) store_pairs(c);
      return store_pairs(last);
    }
  }
  const Index last = channels - kLanes;
  if (last < 0) {
    const auto all = narrowed(0);
    return void(std::memcpy(row, &all, channels * kBytes));
  }
  for (Index c = 0; c < last; c += kLanes) store(row + c * kBytes, narrowed(c));
  store(row + last * kBytes, narrowed(last));
}

// Writes values * factor to a contiguous row of x. `values` is read in whole vectors.
inline void store_row(const Tensor& x, char* row, Index channels, const float* values, float factor) {
  with_float_format(x.dtype,
                    [&](auto format) FAC_LAMBDA { store_row_as<decltype(format)>(row, channels, values, factor); });
}

inline void scale_row(float* values, Index channels, float factor) {
  for (Index c = 0; c < channels; c += kLanes) store(values + c, load(values + c) * factor);
}

inline void scale_row(float* values, Index channels, const float* factors) {
  for (Index c = 0; c < channels; c += kLanes) store(values + c, load(values + c) * load(factors + c));
}

}  // namespace fac::FAC_ISA
