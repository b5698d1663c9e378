// Where the backward pass adds what does not go to consecutive rows: the bias's gradient, and those of gathered keys.
#pragma once

#include "attention/backward/products.h"
#include "attention/scores.h"

namespace fac::FAC_ISA {

// Adds `part` to `total`, and clears it.
FAC_INLINE void move_sums(float* part, float* total, Index count) {
  for (Index c = 0; c < count; c += kLanes) {
    store(total + c, load(total + c) + load(part + c));
    store(part + c, Floats{});
  }
}

// The same for rows whose totals lie too far apart for the hardware to guess.
inline void scatter_sums(SumRows parts, float* const* totals, Index count) {
  for (Index n = 0; n < count; ++n) {
    const float* ahead = totals[std::min(n + 3, count - 1)];
    for (Index c = 0; c < parts.stride; c += 16) {
      __builtin_prefetch(ahead + c, 1);
      move_sums(parts[n] + c, totals[n] + c, 16);
    }
  }
}

// Adds a row's gradients of its scores, which lie in `line` by column, to dbias. See Round for its shape.
inline void add_to_dbias(const Problem& problem, Index sequence, const Row& row, const Tile& tile, float* line) {
  const Tensor& dbias = problem.dbias;
  const Index head = problem.attn_bias.shape[1] > 1 ? row.head : row.head / problem.group() % dbias.shape[1];
  char* const entries = dbias.at(sequence % dbias.shape[0], head, row.query);
  const Range seen = columns_seen(row, tile);
  with_float_format(dbias.dtype, [&](auto format) FAC_LAMBDA {
    using Format = decltype(format);
    constexpr Index kBytes = kElementBytes<Format>;
    Index j = seen.first;
    if (!tile.gathered && dbias.stride[3]) {
      char* const first = entries + tile.keys.first * kBytes;
      for (; j + kLanes <= seen.end; j += kLanes) {
        __builtin_prefetch(first + 4 * dbias.stride[2] + j * kBytes, 1);
        store(first + j * kBytes, Format::narrow(Format::load(first, j) + load(line + j)));
      }
    }
    for (; j < seen.end; ++j) {
      char* const entry = entries + tile.key(j) * dbias.stride[3];
      store(entry, Format::narrow(splat(load_scalar(dbias, entry) + line[j]))[0]);
    }
  });
}

// A chunk's sums of dk and dv for the keys that its queries have chosen, which may be few of the sequence's.
class ChosenSums {
 public:
  ChosenSums(const Problem& problem, const Sequence& sequence, Index queries, Index floats, Scratch& scratch)
      : most_(std::min(sequence.seqlen_k, queries * problem.block_indices.shape[3] * problem.block_k)),
        sums_{scratch.take<float>(most_ * floats), floats},
        keys_(scratch.take<int32_t>(most_)),
        places_(scratch.take<int32_t>(sequence.seqlen_k)) {
    std::fill_n(places_, sequence.seqlen_k, -1);
  }

  float* of(Index key) {
    if (places_[key] < 0) {
      std::fill_n(sums_[count_], sums_.stride, 0.0f);
      keys_[count_] = key;
      places_[key] = count_++;
    }
    return sums_[places_[key]];
  }

  void move_to(SumRows totals) {
    for (Index i = 0; i < count_; ++i) {
      move_sums(sums_[i], totals[keys_[i]], sums_.stride);
      places_[keys_[i]] = -1;
    }
    count_ = 0;
  }

 private:
  const Index most_;
  const SumRows sums_;
  int32_t *const keys_, *const places_;  // by place, and by key
  Index count_ = 0;
};

}  // namespace fac::FAC_ISA
