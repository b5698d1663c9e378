// The forward pass for a sequence with so few queries and keys that setting up either of the others would take longer
// than its arithmetic. Channels lie in the lanes, and all keys are taken at once, in fp32.
#include "attention/forward.h"
#include "attention/prefill/reader.h"
#include "attention/results.h"

namespace fac::FAC_ISA {
namespace {

class BriefPass {
 public:
  BriefPass(const Problem& problem, const Task& task)
      : problem_(problem),
        task_(task),
        sequence_(problem.sequences[task.sequence]),
        keys_seen_{task.keys.first, task.keys.first + task.keys.size()},
        count_(task.queries.size() * problem.group()),
        reader_(problem, sequence_, scratch_),
        key_floats_(round_up(problem.head_dim(), kLanes)),
        value_floats_(reader_.value_floats()),
        queries_(scratch_.take<float>(count_ * key_floats_)),
        keys_(scratch_.take<float>(round_up(keys_seen_.size(), kTogether) * key_floats_)),
        values_(scratch_.take<float>(keys_seen_.size() * value_floats_)),
        outs_(scratch_.take<float>(count_ * value_floats_)) {
    clear_floats(keys_ + keys_seen_.size() * key_floats_,
                 (round_up(keys_seen_.size(), kTogether) - keys_seen_.size()) * key_floats_);
  }

  void run_head(Index head_k) {
    const ScoreRules rules(problem_, task_.sequence, head_k);
    Reader::Place* place = places_;
    for (Index query = task_.queries.first; query < task_.queries.end; ++query) {
      for (Index g = 0, group = problem_.group(); g < group; ++g) *place++ = {query, head_k * group + g};
    }
    reader_.start_tile(head_k, keys_seen_);
    reader_.read_queries(places_, count_, queries_, key_floats_);
    reader_.read_keys({0, reader_.count()}, keys_, key_floats_);
    reader_.read_values({0, reader_.count()}, values_, value_floats_);
    // One step at a time for all rows, so that their chains of instructions overlap.
    for (Index i = 0; i < count_; ++i) multiply_keys(i);
    for (Index i = 0; i < count_; ++i) score(rules, i);
    for (Index i = 0; i < count_; ++i) exponentiate(rules, i);
    multiply_values();
    for (Index i = 0; i < count_; ++i) {
      write_row(problem_, rules, task_.sequence, rows_[i].query, rows_[i].head, outs_ + i * value_floats_, max_[i],
                total_[i]);
    }
  }

 private:
  static constexpr int kTogether = 4;  // keys

  void multiply_keys(Index i) {
    const Index floats = key_floats_;
    const float *const query = queries_ + i * floats, *key = keys_;
    for (Index first = 0; first < keys_seen_.size(); first += kLanes) {
      Floats folded[kLanes / kTogether] = {};
      FAC_UNROLL
      for (int part = 0; part < kLanes / kTogether; ++part, key += kTogether * floats) {
        if (first + part * kTogether >= keys_seen_.size()) break;
        Floats sums[1][kTogether] = {};
        for (Index c = 0; c < floats; c += kLanes) {
          add_outer_product(
              sums, [&](int) FAC_LAMBDA { return load(query + c); },
              [&](int n) FAC_LAMBDA { return load(key + n * floats + c); });
        }
        folded[part] = fold_each<kTogether>(sums[0], kAdd);
      }
      store(lines_[i] + first, fold_each<kLanes, kTogether>(folded, kAdd));
    }
  }

  void score(const ScoreRules& rules, Index i) {
    Row& row = rows_[i];
    rules.describe(row, places_[i].query, places_[i].head);
    const Words first = splat(uint32_t(row.visible.first)), count = splat(uint32_t(row.visible.size()));
    Floats largest = splat(std::numeric_limits<float>::lowest()), unused;
    for (Index j = 0; j < keys_seen_.size(); j += kLanes) {
      const Ints keys = lane_numbers() + int32_t(keys_seen_.first + j);
      Floats scores = load(lines_[i] + j);
      if (!rules.plain) scores = rules.score(row, keys, scores, unused);
      scores = Words(keys) - first < count ? scores : -kInfinity;
      largest = maximum(scores, largest);
      store(lines_[i] + j, scores);
    }
    max_[i] = fold(largest, kMaximum);
  }

  void exponentiate(const ScoreRules& rules, Index i) {
    Floats total{};
    for (Index j = 0; j < keys_seen_.size(); j += kLanes) {
      Floats weights = exp2((load(lines_[i] + j) - max_[i]) * rules.to_log2);
      total += weights;
      if (rules.dropout) weights = rules.dropout.kept(rows_[i].dropout_hash, keys_seen_.first + j) ? weights : 0;
      store(lines_[i] + j, weights);
    }
    total_[i] = sum_of(total);
  }

  void multiply_values() const {
    if (!keys_seen_.size()) return clear_floats(outs_, count_ * value_floats_);
    multiply(count_, {0, value_floats_}, keys_seen_.size(), by_rows(lines_[0], Fixed<kMostBriefKeys>()),
             by_rows(values_, value_floats_),
             [outs = outs_, stride = value_floats_](Index i, Index c, Floats sum)
                 FAC_LAMBDA { store(outs + i * stride + c, sum); });
  }

  const Problem& problem_;
  const Task& task_;
  const Sequence& sequence_;
  const Range keys_seen_;
  const Index count_;  // the rows of one head
  Scratch scratch_;
  Reader reader_;
  const Index key_floats_, value_floats_;
  float *const queries_, *const keys_, *const values_, *const outs_;
  Reader::Place places_[kMostBriefRows];
  Row rows_[kMostBriefRows];
  float max_[kMostBriefRows], total_[kMostBriefRows];
  alignas(64) float lines_[kMostBriefRows][kMostBriefKeys];  // products, then scores, then weights
};

void prefetch(const Problem& problem, const Task& task, Index head_k) {
  for (const Tensor* x : {&problem.k, &problem.v}) prefetch_keys(problem, *x, task, head_k, kMostBriefKeys);
  for (const Tensor* x : {&problem.q, &problem.out})
    prefetch_queries(problem, *x, task, task.queries.first, head_k, kMostBriefRows);
}

}  // namespace

void brief(const Problem& problem, const Task& task, const Task* next, float*) {
  BriefPass pass(problem, task);
  for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
    const bool last = head_k + 1 == task.heads_k.end;
    if (const Task* following = last ? next : &task)
      prefetch(problem, *following, last ? next->heads_k.first : head_k + 1);
    pass.run_head(head_k);
  }
}

}  // namespace fac::FAC_ISA
