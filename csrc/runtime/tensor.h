// A strided view of someone else's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

// A function outside a build's own namespace must be inlined always, or be defined in a shared .cpp file. Otherwise the
// linker could keep the copy with the newest instructions, for every build to call.
#define FAC_INLINE inline __attribute__((always_inline))
#define FAC_QUOTE(text) #text

namespace fac {

using Index = std::ptrdiff_t;

FAC_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FAC_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
FAC_INLINE constexpr Index round_down(Index a, Index b) { return a / b * b; }

struct Range {
  Index first, end;
  FAC_INLINE Index size() const { return std::max<Index>(end - first, 0); }
  FAC_INLINE Range within(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
  FAC_INLINE bool holds(Range other) const { return first <= other.first && other.end <= end; }

  // The least range that holds both.
  FAC_INLINE Range hull(Range other) const {
    if (!size() || !other.size()) return other.size() ? other : *this;
    return {std::min(first, other.first), std::max(end, other.end)};
  }
};

// Keys and values stored as int32 are packed int4, and as uint8 are fp8 (e4m3fn).
enum class Dtype { float32, float16, bfloat16, float64, int8, uint8, int32, int64 };

template <class T>
FAC_INLINE T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Always four axes, aligned to the right. An axis of size one has stride zero, so it broadcasts.
struct Tensor {
  char* data = nullptr;
  bool given = false;
  Dtype dtype = Dtype::float32;
  Index shape[4] = {1, 1, 1, 1};
  Index stride[4] = {};  // in bytes

  FAC_INLINE explicit operator bool() const { return given; }

  FAC_INLINE char* at(Index a, Index b, Index c, Index d = 0) const {
    return data + a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3];
  }

  // The bytes from the first element to the end of the last.
  FAC_INLINE Index span(Index element_bytes) const {
    if (!shape[0] || !shape[1] || !shape[2] || !shape[3]) return 0;
    return at(shape[0] - 1, shape[1] - 1, shape[2] - 1, shape[3] - 1) - data + element_bytes;
  }

  FAC_INLINE Index integer(Index a, Index b, Index c, Index d) const {
    return dtype == Dtype::int32 ? read<int32_t>(at(a, b, c, d)) : read<int64_t>(at(a, b, c, d));
  }
};

}  // namespace fac
