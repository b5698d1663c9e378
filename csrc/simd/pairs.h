// Two 16-bit values to a word, for the dot-product instructions, which do twice the work of a multiply-add.
#pragma once

#include "simd/formats.h"
#include "simd/vec_math.h"

namespace fac::FAC_ISA {

// The 16-bit lane that word `word` of interleave<Half> takes from each side. The instruction works within 128 bits.
constexpr int interleaved_lane(int half, int word) { return word / 4 * 8 + half * 4 + word % 4; }

template <int Half>
constexpr int interleaving(int lane) {
  return lane % 2 * 2 * kLanes + interleaved_lane(Half, lane / 2);
}

// Pairs each of half of a's 16-bit values with the same one of b.
template <int Half, class Vector>
FAC_INLINE Vector interleave(Vector a, Vector b) {
  return bits_as<Vector>(shuffle<interleaving<Half>>(bits_as<Shorts>(a), bits_as<Shorts>(b)));
}

constexpr int even_lane(int lane) { return 2 * lane; }

FAC_INLINE Packed<Int16Pair> round_to(Int16Pair, Floats first, Floats second) {
  return {Words(shuffle<even_lane>(Shorts(first + kRounder), Shorts(second + kRounder)))};
}

// Rounds 2 * kLanes floats, in order. For integers, they must fit.
template <class Word>
FAC_INLINE Packed<Word> to_pairs(Floats first, Floats second) {
  return round_to(Word(), first, second);
}

// Copies `channels` bf16 values along x's last axis, whatever its stride. Zeros fill the last vector.
FAC_INLINE void load_pairs(const Tensor& x, const char* row, Index channels, void* words) {
  uint16_t* out = static_cast<uint16_t*>(words);
  Index c = 0;
  if (const Index last = channels - 2 * kLanes; x.stride[3] == 2 && last >= 0) {
    for (; c < last; c += 2 * kLanes) {
      const Words pairs = read<Words>(row + 2 * c);
      keep_in_order(pairs);  // or the compiler would call memcpy
      store(out + c, pairs);
    }
    store(out + c, Words{});
    return store(out + last, read<Words>(row + 2 * last));
  }
  if (x.stride[3] == 2) {
    store(out, Words{});
    return void(std::memcpy(out, row, 2 * channels));
  }
  for (; c < round_up(channels, 2 * kLanes); ++c) out[c] = c < channels ? read<uint16_t>(row + c * x.stride[3]) : 0;
}

}  // namespace fac::FAC_ISA
