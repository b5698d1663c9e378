// The two products of the forward pass when many rows meet each key, as in prefill. A tile of keys and values is first
// copied into panels, which settles pages, strides and quantisation. Word is float, or uint32_t for two bf16.
#pragma once

#include "attention/schedule.h"
#include "attention/softmax.h"
#include "matmul/gemm.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

template <class Word>
class PackedProducts {
 public:
  using Weight = Word;
  static constexpr Index kTileKeys =
      std::min(kMostTileKeys, 8192 / kPanel * kPerWord<Word>);  // a panel of values fits L1

  PackedProducts(const Problem& problem, const Task& task, Scratch& scratch)
      : problem_(problem),
        sequence_(problem.sequences[task.sequence]),
        head_(task.heads_k.first),
        head_dim_(problem.head_dim()),
        head_dim_v_(problem.head_dim_v()),
        k_words_(round_up(ceil_div(head_dim_, kPerWord<Word>), kLanes)),
        v_columns_(round_up(head_dim_v_, kLanes)) {
    // With qv, a query is q followed by qv, and a key is k followed by v.
    const Index words = k_words_ + (problem.qv ? round_up(ceil_div(head_dim_v_, kPerWord<Word>), kLanes) : 0);
    depth_ = problem.qv ? words : ceil_div(head_dim_, kPerWord<Word>);
    keys_ = {scratch.take<Word>(Panels<Word>::words(words, kTileKeys)), words};
    values_ = {scratch.take<Word>(Panels<Word>::words(kTileKeys / kPerWord<Word>, v_columns_)),
               kTileKeys / kPerWord<Word>};
    staged_ = scratch.take<Word>(std::max(kLanes * words, 2 * v_columns_));
    scales_ = scratch.take<float>(round_up(std::max(head_dim_, head_dim_v_), kLanes));
  }

  Index query_words() const { return keys_.depth; }
  Index out_floats() const { return v_columns_; }

  void load_query(const ForwardRow& row) const {
    const Index token = sequence_.q_start + row.query;
    Word* q = static_cast<Word*>(row.q);
    load_words(problem_.q, {}, {sequence_.q_row, token}, row.head, head_dim_, q);
    if (problem_.qv) load_words(problem_.qv, {}, {sequence_.q_row, token}, row.head, head_dim_v_, q + k_words_);
  }

  void start_tile(Range keys) {
    locate(keys);
    pack_keys();
    pack_values();
  }

  void multiply_keys(Block& block) const {
    const Word* queries[kBlockRows];
    for (Index i = 0; i < block.count; ++i) queries[i] = static_cast<const Word*>(block.rows[i]->q);
    multiply_rows(block, queries, keys_, depth_, [lines = block.lines](Index i, Index j, Floats sum) FAC_LAMBDA {
      store(lines + i * kLineStride + j, sum);
    });
  }

  void multiply_values(Block& block) const {
    float* outs[kBlockRows];
    for (Index i = 0; i < block.count; ++i) outs[i] = block.rows[i]->out;
    const Index first = block.columns.first / kPerWord<Word>,
                depth = ceil_div(block.columns.end, kPerWord<Word>) - first;
    const Word* weights = reinterpret_cast<const Word*>(block.lines) + first;
    multiply(
        block.count, 0, v_columns_, depth,
        [weights](Index i, Index k) FAC_LAMBDA { return weights[i * kLineStride + k]; }, values_.from(first),
        [&outs, &block](Index i, Index j) FAC_LAMBDA { return load(outs[i] + j) * block.rescale[i]; },
        [&outs](Index i, Index j, Floats sum) FAC_LAMBDA { store(outs[i] + j, sum); },
        [&block]() FAC_LAMBDA { block.ahead.step(); });
  }

  void finish_row(const ForwardRow&) const {}

 protected:
  template <class Element, class Finish>
  static FAC_INLINE void multiply_rows(Block& block, const Element* const* queries, const Panels<Element>& keys,
                                       Index depth, Finish finish) {
    const Range columns = widened(block.columns, kLanes);
    multiply(
        block.count, columns.first, columns.end, depth,
        [queries](Index i, Index k) FAC_LAMBDA { return queries[i][k]; }, keys.from(0),
        [](Index, Index) FAC_LAMBDA { return Sums<Element>{}; }, finish, [&block]() FAC_LAMBDA { block.ahead.step(); });
  }

  void locate(Range keys) {
    count_ = keys.size();
    problem_.locate(sequence_, keys, slots_);
  }

  void load_floats(const Tensor& x, const Tensor& scale, Slot slot, Index head, Index channels, float* out) const {
    load_row(x, x.at(slot.row, slot.token, head), channels, out);
    if (!scale) return;
    const char* address = scale.at(slot.row, slot.token, head);
    if (scale.stride[3] == 0) return scale_row(out, channels, load_scalar(scale, address));
    load_row(scale, address, channels, scales_);
    scale_row(out, channels, scales_);
  }

  void load_words(const Tensor& x, const Tensor& scale, Slot slot, Index head, Index channels, Word* out) const {
    if constexpr (kPerWord<Word> == 1) {
      load_floats(x, scale, slot, head, channels, out);
    } else {
      load_pairs(x, x.at(slot.row, slot.token, head), channels, out);
    }
  }

  void pack_keys() {
    const Index words = keys_.depth;
    for (Index first = 0; first < count_; first += kLanes) {
      for (Index n = first; n < first + kLanes; ++n) {
        Word* row = staged_ + (n - first) * words;
        if (n >= count_) {
          std::fill_n(row, words, Word{});
          continue;
        }
        if (n + kRowsAhead < count_) prefetch_row(problem_.k, slots_[n + kRowsAhead], head_);
        load_words(problem_.k, problem_.k_scale, slots_[n], head_, head_dim_, row);
        if (problem_.qv) load_words(problem_.v, problem_.v_scale, slots_[n], head_, head_dim_v_, row + k_words_);
      }
      keys_.set_columns(first, staged_, words);
    }
  }

  void pack_values() {
    float* rows = reinterpret_cast<float*>(staged_);
    for (Index first = 0; first < count_; first += kPerWord<Word>) {
      for (Index n = first; n < first + kPerWord<Word>; ++n) {
        float* row = rows + (n - first) * v_columns_;
        if (n + kRowsAhead < count_) prefetch_row(problem_.v, slots_[n + kRowsAhead], head_);
        if (n < count_) {
          load_floats(problem_.v, problem_.v_scale, slots_[n], head_, head_dim_v_, row);
        } else {
          std::fill_n(row, v_columns_, 0.0f);
        }
      }
      if constexpr (kPerWord<Word> == 2) {
        // A word pairs one channel of two keys. The floats came from bf16, so their low halves are zero.
        for (Index c = 0; c < v_columns_; c += kLanes) {
          store(staged_ + c, read<Words>(staged_ + c) >> 16 | read<Words>(staged_ + v_columns_ + c));
        }
      }
      values_.set_row(first / kPerWord<Word>, staged_, v_columns_);
    }
  }

  const Problem& problem_;
  const Sequence& sequence_;
  const Index head_, head_dim_, head_dim_v_, k_words_, v_columns_;
  Index depth_, count_ = 0;
  Panels<Word> keys_, values_;  // [channel][key] and [key][channel]
  Word* staged_;
  float* scales_;
  Slot slots_[kTileKeys];
};

}  // namespace fac::FAC_ISA
