// The twin of _core/dropout.py.
#pragma once

#include "attention/problem.h"
#include "simd/vec.h"

namespace fac::FAC_ISA {

class Dropout {
 public:
  explicit Dropout(const Problem& problem) : active_(problem.dropout_p > 0) {
    if (!active_) return;
    row_seed_ = problem.seed.integer(0, 0, 0, 0);
    key_seed_ = problem.seed.integer(0, 0, 0, 1);
    threshold_ = problem.dropout_p * (1 << 24);
    survivor_scale = 1 / (1 - problem.dropout_p);
  }

  explicit operator bool() const { return active_; }

  uint32_t row_hash(uint32_t sequence, uint32_t head, uint32_t query) const {
    return active_ ? mix(mix(mix(row_seed_ + sequence) + head) + query) : 0;
  }

  // All ones where the weights of these keys survive.
  FAC_INLINE Ints kept(uint32_t row_hash, Ints keys) const {
    const Words hash = mix(row_hash ^ mix(bits_as<Words>(keys) + key_seed_));
    return bits_as<Ints>(hash >> 8) >= threshold_;
  }

  float survivor_scale = 1;

 private:
  template <class T>
  static FAC_INLINE T mix(T x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
  }

  bool active_;
  uint32_t row_seed_ = 0, key_seed_ = 0;
  int32_t threshold_ = 0;
};

}  // namespace fac::FAC_ISA
