// A task whose sequence has so few keys that the bookkeeping for each row would outweigh its arithmetic.
//
// The queries lie in the lanes, so one vector does the softmax of kLanes rows. All keys are taken at once, in fp32, and
// no row has any state.
#pragma once

#include "attention/prefill/reader.h"
#include "attention/results.h"

namespace fac::FAC_ISA {

template <class Word>  // float; a template, so that only the builds that use it compile it
class FewKeysPass {
 public:
  static bool can_run(const Problem& problem, const Task& task) {
    return problem.sequences[task.sequence].seqlen_k <= kMostKeys && task.partial < 0 && !problem.sparse() &&
           !problem.qv && !problem.dropout_p && !problem.qk_descale && ScoreRules(problem, task.sequence, 0).plain;
  }

  static void run(const Problem& problem, const Task& task, const Task* next) {
    FewKeysPass pass(problem, task);
    for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
      const bool last = head_k + 1 == task.heads_k.end;
      pass.run_head(head_k, last ? next : &task, !last ? head_k + 1 : next ? next->heads_k.first : 0);
    }
  }

 private:
  static constexpr Index kMostKeys = 128, kRows = kPanel;

  FewKeysPass(const Problem& problem, const Task& task)
      : problem_(problem),
        task_(task),
        sequence_(problem.sequences[task.sequence]),
        rules_(problem, task.sequence, 0),
        group_(problem.group()),
        block_queries_(std::max<Index>(1, kRows / group_)),
        keys_seen_{task.keys.first, task.keys.first + task.keys.size()},
        reader_(problem, sequence_, scratch_),
        key_floats_(round_up(problem.head_dim(), kLanes)),
        key_stride_(spread_stride(key_floats_)),
        value_stride_(spread_stride(reader_.value_floats())),
        keys_(scratch_.take<Word>(keys_seen_.size() * key_stride_)),
        values_(scratch_.take<Word>(keys_seen_.size() * value_stride_)),
        staged_(scratch_.take<Word>(kLanes * key_stride_)),
        queries_{scratch_.take<Word>(Panels<Word>::words(key_floats_, kRows)), key_floats_},
        weights_(scratch_.take<float>(keys_seen_.size() * kRows)),
        outs_(scratch_.take<float>(kRows * value_stride_)) {}

  void run_head(Index head_k, const Task* next, Index next_head_k) {
    reader_.start_tile(head_k, keys_seen_);
    reader_.read_keys({0, reader_.count()}, keys_, key_stride_);
    if (next) prefetch_keys(problem_, problem_.k, *next, next_head_k, kMostKeys);
    reader_.read_values({0, reader_.count()}, values_, value_stride_);

    Index query = task_.queries.first, g = 0;
    for (Index left = task_.queries.size() * group_; left > 0; left -= count_) {
      count_ = std::min(left, kRows);
      const Index first_query = query;
      for (Index i = 0; i < count_; ++i) {
        places_[i] = {query, head_k * group_ + g};
        if (++g == group_) g = 0, ++query;
      }
      const Range keys = problem_.visible_keys(sequence_, {first_query, places_[count_ - 1].query + 1});
      const bool last = left == count_;
      const auto prefetch_next = [&](const Tensor& x) FAC_LAMBDA {
        if (!last) return prefetch_queries(problem_, x, task_, query, head_k, block_queries_);
        if (next) prefetch_queries(problem_, x, *next, next->queries.first, next_head_k, block_queries_);
      };
      load_queries();
      prefetch_next(problem_.q);
      if (keys.size()) multiply_keys(keys);
      if (last && next) prefetch_keys(problem_, problem_.v, *next, next_head_k, kMostKeys);
      for (Index first = 0; first < count_; first += kLanes) softmax(keys, first);
      prefetch_next(problem_.out);
      multiply_values(keys);
      write_rows();
    }
  }

  void load_queries() const {
    for (Index first = 0; first < count_; first += kLanes) {
      reader_.read_queries(places_ + first, std::min<Index>(kLanes, count_ - first), staged_, key_stride_);
      queries_.set_columns(first, staged_, key_stride_);
    }
  }

  void multiply_keys(Range keys) const {
    multiply(keys.size(), {0, round_up(count_, kLanes)}, problem_.head_dim(),
             by_rows(keys_ + (keys.first - keys_seen_.first) * key_stride_, key_stride_), queries_,
             [scores = weights_](Index n, Index i, Floats sum) FAC_LAMBDA { store(scores + n * kRows + i, sum); });
  }

  // For the kLanes rows from `first` on.
  void softmax(Range keys, Index first) {
    float* const scores = weights_ + first;
    const Index count = keys.size();
    mask_keys(keys, first);
    Floats max = splat(std::numeric_limits<float>::lowest()), total{};
    for (Index n = 0; n < count; ++n) max = maximum(load(scores + n * kRows), max);
    const auto step = [&, to_log2 = rules_.to_log2](auto vectors, float* column) FAC_LAMBDA {
      constexpr int kCount = vectors();
      Floats weights[kCount];
      set_each(weights, [&](int n) FAC_LAMBDA { return (load(column + n * kRows) - max) * to_log2; });
      exp2_each(weights);
      FAC_UNROLL
      for (int n = 0; n < kCount; ++n) total += weights[n], store(column + n * kRows, weights[n]);
    };
    Index n = 0;
    for (; n + 4 <= count; n += 4) step(Fixed<4>(), scores + n * kRows);
    for (; n < count; ++n) step(Fixed<1>(), scores + n * kRows);
    store(max_ + first, max);
    store(total_ + first, total);
  }

  void mask_keys(Range keys, Index first) const {
    const Index last = std::min(first + kLanes, count_) - 1;
    const auto visible = [&](Index i) FAC_LAMBDA { return problem_.visible_keys(sequence_, places_[i].query); };
    if (visible(last).first <= keys.first && visible(first).end >= keys.end) return;
    Ints firsts{}, ends{};
    for (Index i = first; i <= last; ++i) {
      const Range seen = visible(i).within(keys);
      firsts[i - first] = seen.first - keys.first;
      ends[i - first] = std::max<Index>(seen.end - keys.first, 0);
    }
    for (int32_t n = 0; n < keys.size(); ++n) {
      float* const scores = weights_ + n * kRows + first;
      store(scores, firsts <= n && n < ends ? load(scores) : splat(-kInfinity));
    }
  }

  void multiply_values(Range keys) const {
    if (!keys.size()) return clear_floats(outs_, count_ * value_stride_);
    multiply(count_, {0, reader_.value_floats()}, keys.size(), by_columns(weights_, Fixed<kRows>()),
             by_rows(values_ + (keys.first - keys_seen_.first) * value_stride_, value_stride_),
             [outs = outs_, stride = value_stride_](Index i, Index c, Floats sum)
                 FAC_LAMBDA { store(outs + i * stride + c, sum); });
  }

  void write_rows() const {
    const Problem& p = problem_;
    if (p.lse || p.s_aux || p.v_descale) {
      for (Index i = 0; i < count_; ++i) {
        write_row(p, rules_, task_.sequence, places_[i].query, places_[i].head, outs_ + i * value_stride_, max_[i],
                  total_[i]);
      }
      return;
    }
    const TokenRows to(p.out, sequence_);
    with_float_format(p.out.dtype, [&, outs = outs_, stride = value_stride_](auto format) FAC_LAMBDA {
      for (Index i = 0, count = count_, channels = p.head_dim_v(); i < count; ++i) {
        const float factor = total_[i] == 0 ? 0 : 1 / total_[i];
        store_row_as<decltype(format)>(to.at(places_[i].query, places_[i].head), channels, outs + i * stride, factor);
      }
    });
  }

  const Problem& problem_;
  const Task& task_;
  const Sequence& sequence_;
  const ScoreRules rules_;
  const Index group_, block_queries_;
  const Range keys_seen_;
  Scratch scratch_;
  Reader reader_;
  const Index key_floats_, key_stride_, value_stride_;
  Word *const keys_, *const values_, *const staged_;
  const Panels<Word> queries_;  // [channel][row]
  float* const weights_;        // [key][row]
  float* const outs_;
  Index count_ = 0;  // the rows of the current block
  Reader::Place places_[kRows];
  alignas(64) float max_[kRows], total_[kRows];
};

}  // namespace fac::FAC_ISA
