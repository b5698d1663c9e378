// Reading rows of queries, keys and values, which settles pages, strides, formats and scales.
#pragma once

#include "attention/prefill/block.h"
#include "runtime/scratch.h"
#include "simd/pairs.h"

namespace fac::FAC_ISA {

// Word is float, or Bf16Pair if the tensors are bf16. With qv, a query is q and then qv, and a key is k and then v.
class Reader {
 public:
  Reader(const Problem& problem, const Sequence& sequence, Scratch& scratch)
      : problem(problem),
        sequence_(sequence),
        scales_(scratch.take<float>(round_up(std::max(problem.head_dim(), problem.head_dim_v()), kLanes))) {}

  // The Words of a query or key that count. Zeros follow, to the end of a vector.
  template <class Word>
  Index depth() const {
    if (!problem.qv) return ceil_div(problem.head_dim(), kPerWord<Word>);
    return second_part<Word>() + ceil_div(problem.head_dim_v(), kPerWord<Word>);
  }

  Index value_floats() const { return round_up(problem.head_dim_v(), kLanes); }
  Index count() const { return count_; }

  void start_tile(Index head_k, const Tile& tile) {
    head_k_ = head_k;
    count_ = tile.count;
    tile.locate(problem, sequence_, slots_);
  }

  template <class Word>
  void read_queries(PrefillRow* const* rows, Index count, Word* const* out) const {
    const auto read_part = [&](const Tensor& x, Index channels, Index offset) FAC_LAMBDA {
      const TokenRows from(x, sequence_);
      load_rows<Word>(
          x, count, channels, [&](Index i) FAC_LAMBDA { return from.at(rows[i]->query, rows[i]->head); },
          [&](Index i) FAC_LAMBDA { return out[i] + offset; });
    };
    read_part(problem.q, problem.head_dim(), 0);
    if (problem.qv) read_part(problem.qv, problem.head_dim_v(), second_part<Word>());
  }

  // `part` counts from the start of the tile.
  template <class Word>
  void read_keys(Range part, Word* out, Index stride) const {
    read_tokens(problem.k, problem.k_scale, problem.head_dim(), part, out, stride);
    if (problem.qv) read_values(part, out + second_part<Word>(), stride);
  }

  template <class Word>
  void read_values(Range part, Word* out, Index stride) const {
    read_tokens(problem.v, problem.v_scale, problem.head_dim_v(), part, out, stride);
  }

  // Calls body(part) for each kLanes keys of the tile.
  template <class Body>
  FAC_INLINE void for_each_group(Body body) const {
    for (Index first = 0; first < count_; first += kLanes) body(Range{first, std::min(first + kLanes, count_)});
  }

  const Problem& problem;

 private:
  template <class Word>
  Index second_part() const {
    return round_up(ceil_div(problem.head_dim(), kPerWord<Word>), kLanes);
  }

  // Row i goes from the address from(i) to to(i).
  template <class Word, class From, class To>
  static FAC_INLINE void load_rows(const Tensor& x, Index count, Index channels, From from, To to) {
    if constexpr (std::is_same_v<Word, Bf16Pair>) {
      for (Index i = 0; i < count; ++i) load_pairs(x, from(i), channels, to(i));
    } else {
      with_format(x.dtype, [&, stride = x.stride[3]](auto format) FAC_LAMBDA {
        for (Index i = 0; i < count; ++i) load_row_as<decltype(format)>(from(i), stride, channels, to(i));
      });
    }
  }

  template <class Word>
  __attribute__((noinline)) void read_tokens(const Tensor& x, const Tensor& scale, Index channels, Range part,
                                             Word* out, Index stride) const {
    const Slot* const slots = slots_ + part.first;
    load_rows<Word>(
        x, part.size(), channels,
        [slots, base = x.at(0, 0, head_k_), row = x.stride[0], token = x.stride[1]](Index n)
            FAC_LAMBDA { return base + slots[n].row * row + slots[n].token * token; },
        [&](Index n) FAC_LAMBDA { return out + n * stride; });
    if constexpr (std::is_same_v<Word, float>) {
      for (Index n = 0; scale && n < part.size(); ++n) apply(scale, slots[n], channels, out + n * stride);
    }
  }

  void apply(const Tensor& scale, Slot slot, Index channels, float* row) const {
    const char* address = scale.at(slot.row, slot.token, head_k_);
    if (scale.stride[3] == 0) return scale_row(row, channels, load_scalar(scale, address));
    load_row(scale, address, channels, scales_);
    scale_row(row, channels, scales_);
  }

  const Sequence& sequence_;
  float* const scales_;
  Index head_k_ = 0, count_ = 0;
  Slot slots_[kMostTileKeys];
};

}  // namespace fac::FAC_ISA
