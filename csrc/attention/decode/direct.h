// The two products of the forward pass when few rows meet each key, as in decode. Keys and values are read where they
// lie, with channels in the lanes, and are widened in registers. A scale is applied to whatever it is constant over.
//
// A block holds the rows of several key heads. It takes a run of tokens at a time through all of those heads, so that
// memory is read almost in order.
#pragma once

#include "attention/decode/stored.h"
#include "attention/schedule.h"

namespace fac::FAC_ISA {

constexpr Index kDirectRows = 16;  // with more rows to a key, packing pays

// Word is float, or one of the pairs in pairs.h. With integers, each query, and each row's weights within a tile, are
// rounded to 16 bits of their largest.
template <class Word>
class DirectProducts {
  static constexpr bool kIntegers = std::is_same_v<Word, Int16Pair>;
  static constexpr Index kStep = kGroup<Word>;

 public:
  using Weight = std::conditional_t<kIntegers, float, Word>;
  static constexpr Index kTileKeys = kDirectKeys;

  static bool can_run(const Problem& problem) {
    const auto both = [&](auto test) { return test(problem.k.dtype) && test(problem.v.dtype); };
    if constexpr (kIntegers) {
      // The rounding would show in an fp32 result, and the sums of a wider head could overflow.
      if (problem.q.dtype == Dtype::float32 || problem.head_dim() > 512) return false;
      if (!both([](Dtype dtype) { return dtype == Dtype::int8 || dtype == Dtype::int32; })) return false;
    } else if constexpr (kPerWord<Word> == 2) {
      if (!both([](Dtype dtype) { return dtype == Dtype::bfloat16; })) return false;
    }
    return !problem.qv && std::min(problem.head_dim(), problem.head_dim_v()) >= kStep &&
           Stored::can_read(problem, problem.k, problem.k_scale) &&
           Stored::can_read(problem, problem.v, problem.v_scale);
  }

  DirectProducts(const Problem& problem, const Task& task, Scratch& scratch)
      : problem_(problem),
        sequence_(problem.sequences[task.sequence]),
        heads_(task.heads_k.size()),
        head_dim_(problem.head_dim()),
        head_dim_v_(problem.head_dim_v()),
        end_(task.keys.end),
        prefetches_(sequence_.seqlen_k > kTileKeys || problem.sequences.size() > 1),
        keys_(problem.k, problem.k_scale, task.heads_k, head_dim_, scratch),
        values_(problem.v, problem.v_scale, task.heads_k, head_dim_v_, scratch),
        staged_(scratch.take<float>(round_up(head_dim_, kStep))),
        scales_(scratch.take<float>(round_up(std::max(head_dim_, head_dim_v_), kLanes))) {}

  Index query_words() const { return (ceil_div(head_dim_, kStep) + kIntegers) * kLanes; }
  Index out_floats() const { return round_up(head_dim_v_, kStep); }

  void load_query(const ForwardRow& row) const {
    float* q = kPerWord<Word> == 1 ? static_cast<float*>(row.q) : staged_;
    load_row(problem_.q, problem_.q.at(sequence_.q_row, sequence_.q_start + row.query, row.head), head_dim_, q);
    if (problem_.k_scale) keys_.scale_channels(q, head_dim_, sequence_, row.head / problem_.group(), scales_);
    const Index whole = round_down(head_dim_, kStep), padded = round_up(head_dim_, kStep);
    if (whole < padded) std::fill(q + whole, std::copy_backward(q + whole, q + head_dim_, q + padded), 0.0f);
    Word* words = static_cast<Word*>(row.q);
    if constexpr (kIntegers) {
      with_format_of<Word>(keys_.dtype, [&](auto format) {
        for (Index c = 0; c < padded; c += kStep) order_as_loaded<decltype(format)>(q + c);
      });
      store(words + padded / 2, quantize(q, padded, words));
    } else if constexpr (kPerWord<Word> == 2) {
      for (Index c = 0; c < padded; c += kStep) store(words + c / 2, to_pairs<Word>(load(q + c), load(q + c + kLanes)));
    }
  }

  void start_tile(Range keys) {
    const Index following = problem_.sparse() ? 0 : std::min(std::max(keys_.lead(), values_.lead()), end_ - keys.end);
    Slot slots[2 * kDirectKeys];
    problem_.locate(sequence_, {keys.first, keys.end + following}, slots);
    for (Stored* stored : {&keys_, &values_}) {
      stored->locate(slots, keys.size(), following);
      if (prefetches_ && !lead_fetched_) stored->prefetch_lead();
    }
    lead_fetched_ = following > 0;
  }

  void multiply_keys(const Block& block) {
    for_each_run(keys_, block, [&](auto format, auto rows, const Run& run, Index row, Index first) FAC_LAMBDA {
      dot_keys<decltype(format), rows()>(run, block.rows + row, block.line(row) + first);
    });
    keys_.scale_lines(block, sequence_);
  }

  void multiply_values(const Block& block) {
    values_.scale_lines(block, sequence_);
    const Range columns = widened(block.columns, kStep);
    float steps[kBlockRows];
    for (Index i = 0; i < block.count; ++i) {
      if (block.rescale[i] != 1) scale_row(block.rows[i]->out, out_floats(), block.rescale[i]);
      if constexpr (kIntegers) {
        steps[i] = quantize(block.line(i) + columns.first, columns.size(), weights(block, i, columns.first));
      }
    }
    for_each_run(
        values_, block, [&](auto format, auto rows, const Run& run, Index row, Index first) __attribute__((noinline)) {
          constexpr int kVectors = kRegisters == 32 || rows() <= 2 + (kPerWord<Word> == 1) ? 4 : 2;
          weigh_values<decltype(format), rows(), kVectors>(run, block.rows + row, weights(block, row, first),
                                                           steps + row, run.ahead, 0);
        });
  }

  void finish_row(const ForwardRow& row) const {
    const Index whole = round_down(head_dim_v_, kStep), padded = out_floats();
    if constexpr (kPerWord<Word> == 2) {
      with_format_of<Word>(values_.dtype, [&](auto format) {
        for (Index c = 0; c < padded; c += kStep) order_by_channel<decltype(format)>(row.out + c);
      });
    }
    if (whole < padded) std::copy(row.out + padded - (head_dim_v_ - whole), row.out + padded, row.out + whole);
    if (problem_.v_scale && row.max > std::numeric_limits<float>::lowest()) {  // an empty sequence's scales may be NaN
      values_.scale_channels(row.out, head_dim_v_, sequence_, row.head / problem_.group(), scales_);
    }
  }

 private:
  static Word* weights(const Block& block, Index row, Index column) {
    return reinterpret_cast<Word*>(block.line(row)) + column / kPerWord<Word>;
  }

  // Calls body(format, number of rows, run, first row, the run's first token) for up to four rows of one head.
  template <class Body>
  void for_each_run(Stored& stored, const Block& block, Body body) const {
    const Index head_rows = block.count / heads_;
    with_format_of<Word>(stored.dtype, [&](auto format) {
      for (Index first = round_down(block.columns.first, kRun); first < block.columns.end; first += kRun) {
        Run run = stored.start_run(first, prefetches_);
        for (Index h = 0; h < heads_; ++h, stored.next_head(run)) {
          for (Index row = 0, count; row < head_rows; row += count) {
            count = next_rows<4>(head_rows - row);
            with_constant<4>(count, [&](auto rows) FAC_LAMBDA { body(format, rows, run, h * head_rows + row, first); });
          }
        }
      }
    });
  }

  const Problem& problem_;
  const Sequence& sequence_;
  const Index heads_, head_dim_, head_dim_v_, end_;
  const bool prefetches_;  // a tiny call is over before it would pay
  Stored keys_, values_;
  float *staged_, *scales_;
  bool lead_fetched_ = false;
};

}  // namespace fac::FAC_ISA
