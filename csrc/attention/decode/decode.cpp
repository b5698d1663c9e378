// The forward pass when few rows meet each key, as in decode. Its speed is that of the memory, so it reads the cache in
// place and in the order that memory serves best: see kStreams.
#include <optional>
#include <utility>

#include "attention/decode/tile_products.h"
#include "attention/forward.h"
#include "attention/results.h"
#include "attention/tiles.h"

namespace fac::FAC_ISA {
namespace {

struct DecodeRow : Row {
  Floats total;  // its lanes add up to the sum of the weights so far
  float max;     // the largest score so far; a product if the rules are plain
};

class DecodePass {
 public:
  DecodePass(const Problem& problem, const Task& task, const Task* next)
      : problem_(problem),
        task_(task),
        next_(next && next->direct && !problem.sparse() ? next : nullptr),
        head_rows_(task.queries.size() * problem.group()),
        count_(task.heads_k.size() * head_rows_),
        // A tiny call is over before it would pay.
        prefetches_(problem.sequences[task.sequence].seqlen_k > kDecodeKeys || problem.sequences.size() > 1),
        rows_(scratch_.take<DecodeRow>(count_)),
        listed_(scratch_.take<Index>(count_)),
        rescale_(scratch_.take<float>(count_)),
        keys_(problem, task, problem.k, problem.k_scale, problem.head_dim(), scratch_),
        values_(problem, task, problem.v, problem.v_scale, problem.head_dim_v(), scratch_),
        scores_(problem, problem.q, keys_, count_, scratch_),
        outputs_(problem, values_, count_, scratch_) {
    if (problem.qv) value_scores_.emplace(problem, problem.qv, values_, count_, scratch_);
  }

  bool run(float* partials) {
    const Sequence& sequence = problem_.sequences[task_.sequence];
    for_each_row([&](const ScoreRules& rules, Index r, Index query, Index head, Index head_k) {
      rules.describe(rows_[r], query, head);
      rows_[r].total = Floats{};
      rows_[r].max = std::numeric_limits<float>::lowest();
      const Slot slot{sequence.q_row, sequence.q_start + query};
      scores_.load_query(r, slot, head, head_k);
      if (value_scores_) value_scores_->load_query(r, slot, head, head_k);
    });
    TileWalk walk(problem_, task_.sequence, task_.heads_k.first, task_.queries, task_.keys, kDecodeKeys, task_.careful);
    for (const Tile *tile = walk.next(), *following; tile; tile = following) {
      following = walk.next();
      run_tile(*tile, following);
    }
    FiniteCheck finite;
    for_each_row([&](const ScoreRules& rules, Index r, Index query, Index head, Index head_k) {
      const float total = sum_of(rows_[r].total);
      finite.add(outputs_.out(r), values_.padded_channels);
      const float* values =
          total == 0 ? outputs_.out(r) : outputs_.finish_row(r, head_k);  // an empty sequence's scales may be NaN
      if (task_.partial < 0)
        return write_row(problem_, rules, task_.sequence, query, head, values, rows_[r].max, total);
      write_partial(problem_, partials, task_.partial + r, values, rows_[r].max, total);
    });
    return finite.passed();
  }

 private:
  ScoreRules rules_of(Index head_k) const { return {problem_, task_.sequence, task_.heads_k.first + head_k}; }

  // Calls body(rules, row, query, head, key head counted from the task's first).
  template <class Body>
  FAC_INLINE void for_each_row(Body body) const {
    const Index group = problem_.group();
    for (Index head_k = 0, r = 0; head_k < task_.heads_k.size(); ++head_k) {
      const ScoreRules rules = rules_of(head_k);
      const Index first_head = (task_.heads_k.first + head_k) * group;
      for (Index query = task_.queries.first; query < task_.queries.end; ++query) {
        for (Index head = first_head; head < first_head + group; ++head) body(rules, r++, query, head, head_k);
      }
    }
  }

  // Finds this tile's tokens, and those that this thread will probably read after them.
  void locate(const Tile& tile, const Tile* following) {
    const bool foreseen = std::exchange(foreseen_, true);
    std::swap(current_, following_);
    if (!foreseen) current_->locate(problem_, task_, tile);
    if (following) {
      following_->locate(problem_, task_, *following);
    } else {
      const Task& task = next_ ? *next_ : task_;
      const Index first = task.keys.first, end = next_ ? round_down(first, kDecodeKeys) + kDecodeKeys : first;
      following_->locate(problem_, task, task.keys.within({first, end}));
    }
    for (Stored* stored : {&keys_, &values_}) {
      stored->start_tile(*current_, *following_);
      if (prefetches_ && !foreseen) stored->prefetch_lead();
    }
  }

  void run_tile(const Tile& tile, const Tile* following) {
    locate(tile, following);
    const Index columns = current_->padded_columns();
    for (Index j = 0; j < columns; j += kLanes) store(column_keys_ + j, current_->keys_from(j));
    for (Index j = 0; tile.gathered && j < columns; ++j)
      column_keys_[j] = column_keys_[j] < 0 ? -1 : tile.chosen[column_keys_[j] - tile.keys.first];
    tile_keys_ = {tile.keys, column_keys_};
    for (Index first = 0, all = tile.rows.size(); first < all; first += kMostListedRows) {
      const Listed listed{listed_, task_.heads_k.size(), std::min(all - first, kMostListedRows), columns};
      for (Index head = 0, n = 0; head < listed.heads; ++head) {
        for (Index i = first; i < first + listed.per_head; ++i) listed_[n++] = head * head_rows_ + tile.rows[i];
      }
      run_rows(listed, prefetches_ && first == 0);
    }
  }

  void run_rows(const Listed& listed, bool prefetches) {
    scores_.multiply(listed, prefetches);
    if (value_scores_) value_scores_->multiply(listed, prefetches);
    for (Index head = 0; head < listed.heads; ++head) {
      const ScoreRules rules = rules_of(head);
      const Range rows = listed.of_head(head);
      scores_.finish_head(listed, head, rules.scale);
      if (value_scores_) value_scores_->finish_head(listed, head, rules.scale);
      for (Index i = rows.first; i < rows.end; ++i) score(rules, i, listed.columns);
      for (Index i = rows.first; i < rows.end; ++i) exponentiate(rules, i, listed.columns);
      outputs_.set_weights(listed, head, scores_.line(0));
    }
    outputs_.multiply(listed, scores_.line(0), rescale_, prefetches && !value_scores_);
  }

  // Turns a listed row's products into scores, and raises its maximum.
  __attribute__((noinline)) void score(const ScoreRules& rules, Index i, Index columns) {
    DecodeRow& row = rows_[listed_[i]];
    float* line = scores_.line(i);
    for (Index j = 0; value_scores_ && j < columns; j += kLanes)
      store(line + j, load(line + j) + load(value_scores_->line(i) + j));
    rules.score(row, tile_keys_, {0, columns}, line);
    const Words first = splat(uint32_t(row.visible.first)), count = splat(uint32_t(row.visible.size()));
    Floats largest = splat(row.max);
    for (Index j = 0; j < columns; j += kLanes) {
      const Floats scores = Words(load(column_keys_ + j)) - first < count ? load(line + j) : -kInfinity;
      largest = maximum(scores, largest);
      store(line + j, scores);
    }
    const float max = fold(largest, kMaximum);
    rescale_[i] = max == row.max ? 1 : exp2(splat((row.max - max) * rules.to_log2))[0];
    row.max = max;
  }

  // Turns a listed row's scores into weights.
  __attribute__((noinline)) void exponentiate(const ScoreRules& rules, Index i, Index columns) {
    DecodeRow& row = rows_[listed_[i]];
    float* line = scores_.line(i);
    const Floats max = splat(row.max), to_log2 = splat(rules.to_log2);
    Floats total{};
    for (Index j = 0; j < columns; j += 2 * kLanes) {
      Floats weights[2];
      set_each(weights, [&](int n) FAC_LAMBDA { return (load(line + j + n * kLanes) - max) * to_log2; });
      exp2_each(weights);
      total += weights[0] + weights[1];
      store(line + j, weights[0]);
      store(line + j + kLanes, weights[1]);
    }
    row.total = row.total * rescale_[i] + total;
    for (Index j = 0; rules.dropout && j < columns; j += kLanes) {
      store(line + j, rules.dropout.kept(row.dropout_hash, load(column_keys_ + j)) ? load(line + j) : 0);
    }
  }

  const Problem& problem_;
  const Task &task_, *const next_;
  const Index head_rows_, count_;
  const bool prefetches_;
  Scratch scratch_;
  DecodeRow* const rows_;
  Index* const listed_;
  float* const rescale_;  // what the earlier tiles' sums shrink by, for each listed row
  Stored keys_, values_;
  KeyProducts scores_;
  std::optional<KeyProducts> value_scores_;  // of qv
  ValueProducts outputs_;
  Streams tiles_[2], *current_ = tiles_, *following_ = tiles_ + 1;
  bool foreseen_ = false;  // following_ holds the tile that comes next
  alignas(64) int32_t column_keys_[kDecodeKeys];
  ColumnKeys tile_keys_{};
};

}  // namespace

bool decode(const Problem& problem, const Task& task, const Task* next, float* partials) {
  return DecodePass(problem, task, next).run(partials);
}

Index direct_rows(const Problem& problem) {
  const bool readable = Stored::can_read(problem, problem.k, problem.k_scale, problem.head_dim()) &&
                        Stored::can_read(problem, problem.v, problem.v_scale, problem.head_dim_v());
  // Narrow vectors run out of arithmetic sooner, and then gain more from the packed products.
  return readable ? std::max(kMostDirectRows, Index{3 * kLanes}) : 0;
}

}  // namespace fac::FAC_ISA
