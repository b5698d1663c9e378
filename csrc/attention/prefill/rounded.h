// Packed products for bf16 on AVX2, which has no bf16 instruction but multiplies int16 twice as fast as fp32.
//
// Each query and key becomes int16 times a step, a power of two that puts its length just under 2^15 steps. No sum can
// then overflow, and a bf16 of at least 2^7 steps, as nearly all are, is exact. A pair whose steps are so large that
// the rest could show in its score is multiplied again in fp32. Weights and values always are.
#pragma once

#include "attention/prefill/packed.h"

namespace fac::FAC_ISA {

class RoundedProducts : public PackedProducts<float> {
 public:
  static bool can_run(const Problem& problem) {
    return problem.q.dtype == Dtype::bfloat16 && problem.k.dtype == Dtype::bfloat16 && !problem.k_scale && !problem.qv;
  }

  RoundedProducts(const Problem& problem, const Task& task, Scratch& scratch)
      : PackedProducts(problem, task, scratch),
        words_(round_up(ceil_div(head_dim_, 2), kLanes)),
        limit_(kMostScoreStep / std::abs(ScoreRules(problem, task.sequence, head_).scale)),
        rounded_{scratch.take<Int16Pair>(Panels<Int16Pair>::words(words_, kTileKeys)), words_},
        staged_keys_(scratch.take<Int16Pair>(kLanes * words_)),
        floats_(scratch.take<float>(kBlockRows * 2 * words_)) {}

  Index query_words() const { return words_ + kLanes; }  // the step follows, and is zero until the query is rounded

  void load_query(const ForwardRow& row) const {
    load_pairs(problem_.q, address_of(row), head_dim_, row.q);
    step_of(row) = 0;
  }

  void start_tile(Range keys) {
    locate(keys);
    Int16Pair* rows[kLanes];
    for (Index i = 0; i < kLanes; ++i) rows[i] = staged_keys_ + i * words_;
    for (Index first = 0; first < count_; first += kLanes) {
      const Index count = std::min<Index>(kLanes, count_ - first);
      for (Index n = first; n < first + count; ++n) {
        if (n + kRowsAhead < count_) prefetch_row(problem_.k, slots_[n + kRowsAhead], head_);
        load_pairs(problem_.k, problem_.k.at(slots_[n].row, slots_[n].token, head_), head_dim_, rows[n - first]);
      }
      store(steps_ + first, round_rows(rows, count));
      rounded_.set_columns(first, staged_keys_, words_);
    }
    largest_step_ = *std::max_element(steps_, steps_ + count_);
    has_floats_ = false;
    pack_values();
  }

  template <class Pair = Int16Pair>
  void multiply_keys(Block& block) {
    Int16Pair *queries[kBlockRows], *fresh[kBlockRows];
    Index count = 0;
    for (Index i = 0; i < block.count; ++i) {
      fresh[count] = queries[i] = static_cast<Int16Pair*>(block.rows[i]->q);
      count += step_of(*block.rows[i]) == 0;
    }
    for (Index first = 0; first < count; first += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - first);
      const Floats steps = round_rows(fresh + first, rows);
      for (Index i = 0; i < rows; ++i) store(fresh[first + i] + words_, steps[i]);
    }
    float steps[kBlockRows], largest = 0;
    for (Index i = 0; i < block.count; ++i) largest = std::max(largest, steps[i] = step_of(*block.rows[i]));
    multiply_rows(block, queries, static_cast<const Panels<Pair>&>(rounded_), ceil_div(head_dim_, 2),
                  [lines = block.lines, &steps, key_steps = steps_](Index i, Index j, Ints sum) FAC_LAMBDA {
                    store(lines + i * kLineStride + j, to_floats(sum) * (load(key_steps + j) * steps[i]));
                  });
    if (!(largest * largest_step_ < limit_)) multiply_large_pairs(block, steps);
  }

 private:
  // The limit on a pair's two steps times the softmax scale. The product of its lengths and the scale is then between
  // 128 and 512, which trained models seldom reach. Just below it, a score's error is like a bf16 weight's rounding.
  static constexpr float kMostScoreStep = 0x1p-21f;

  const char* address_of(const Row& row) const {
    return problem_.q.at(sequence_.q_row, sequence_.q_start + row.query, row.head);
  }

  float& step_of(const ForwardRow& row) const { return static_cast<float*>(row.q)[words_]; }

  // Turns up to kLanes rows from bf16 into int16. Returns their steps, which are infinite unless the lengths are
  // finite.
  Floats round_rows(Int16Pair* const* rows, Index count) const {
    const auto even = [](const Int16Pair* pairs) { return bits_as<Floats>(read<Words>(pairs) << 16); };
    const auto odd = [](const Int16Pair* pairs) { return bits_as<Floats>(read<Words>(pairs) & 0xffff0000); };
    const Index words = words_;
    Floats sums[kLanes];
    for (Index i = 0; i < kLanes; ++i) {
      Floats evens{}, odds{};
      for (Index c = 0; i < count && c < words; c += kLanes) {
        evens += even(rows[i] + c) * even(rows[i] + c);
        odds += odd(rows[i] + c) * odd(rows[i] + c);
      }
      sums[i] = evens + odds;
    }
    const Floats squares = fold_each(sums, kAdd) + 0x1p-90f;  // what has underflowed is far below the least step
    const Words exponents = ((bits_as<Words>(squares) >> 23 & 0xff) + 1) / 2 + 49;
    const Floats inverses = bits_as<Floats>((254 - exponents) << 23);
    for (Index i = 0; i < count; ++i) {
      for (Int16Pair *pairs = rows[i], *end = pairs + words; pairs < end; pairs += kLanes) {
        const Floats low = even(pairs) * inverses[i] + kRounder, high = odd(pairs) * inverses[i] + kRounder;
        store(pairs, (bits_as<Words>(low) & 0xffff) | bits_as<Words>(high) << 16);
      }
    }
    return squares < kInfinity ? bits_as<Floats>(exponents << 23) : kInfinity;
  }

  // Pair by pair, so that no score depends on the other keys of its tile.
  __attribute__((noinline)) void multiply_large_pairs(Block& block, const float* steps) {
    if (!std::exchange(has_floats_, true)) pack_keys();
    const float* queries[kBlockRows];
    for (Index i = 0; i < block.count; ++i) {
      float* q = floats_ + i * 2 * words_;
      load_row(problem_.q, address_of(*block.rows[i]), head_dim_, q);
      queries[i] = q;
    }
    multiply_rows(block, queries, keys_, head_dim_,
                  [this, lines = block.lines, steps](Index i, Index j, Floats sum) FAC_LAMBDA {
                    float* products = lines + i * kLineStride + j;
                    store(products, load(steps_ + j) * steps[i] < limit_ ? load(products) : sum);
                  });
  }

  const Index words_;
  const float limit_;  // on the product of two steps
  const Panels<Int16Pair> rounded_;
  Int16Pair* const staged_keys_;
  float* const floats_;
  float steps_[kTileKeys], largest_step_ = 0;
  bool has_floats_ = false;
};

}  // namespace fac::FAC_ISA
