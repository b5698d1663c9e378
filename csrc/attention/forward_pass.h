// The forward pass: for each task, for each tile of keys, for each block of rows: multiply, softmax, multiply.
#pragma once

#include <utility>

#include "attention/results.h"
#include "attention/softmax.h"
#include "attention/tiles.h"
#include "matmul/matmul.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

// A row is read just before its first tile and written just after its last, so that memory works while we multiply.
template <class Products>
class ForwardPass {
 public:
  // `next` is the task that this thread will probably run after this one, if any.
  static void run(const Problem& problem, const Task& task, const Task* next, float* partials) {
    ForwardPass pass(problem, task, next, partials);
    TileWalk walk(problem, task.sequence, task.heads_k.first, task.queries, task.keys, Products::kTileKeys);
    while (const Tile* tile = walk.next()) pass.run_tile(*tile);
    pass.finish_other_rows();
  }

 private:
  ForwardPass(const Problem& problem, const Task& task, const Task* next, float* partials)
      : problem_(problem),
        task_(task),
        next_(next),
        sequence_(problem.sequences[task.sequence]),
        partials_(partials),
        products_(problem, task, scratch_),
        rules_(problem, task.sequence, task.heads_k.first),
        head_rows_(task.queries.size() * problem.group()),
        count_(task.heads_k.size() * head_rows_),
        state_floats_(round_up(products_.query_words() + products_.out_floats() + kLanes, 16)),
        rows_(scratch_.take<ForwardRow>(count_)),
        fresh_(scratch_.take<float>(count_ * state_floats_)),
        freed_(scratch_.take<float*>(count_)) {
    block_.lines = scratch_.take<float>(kBlockRows * kLineStride);
    const Index group = problem.group();
    ForwardRow* row = rows_;
    for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
      for (Index query = task.queries.first; query < task.queries.end; ++query) {
        for (Index head = head_k * group; head < (head_k + 1) * group; ++head, ++row) {
          rules_.describe(*row, query, head);
          row->stage = ForwardRow::kWaiting;
        }
      }
    }
  }

  void run_tile(const Tile& tile) {
    block_.keys = tile.keys;
    products_.start_tile(tile.keys);
    for (Index first = 0, listed = tile.rows.size(), count; first < listed; first += count) {
      count = next_rows<kBlockRows>(listed - first);
      block_.count = 0;
      for (Index h = 0; h < task_.heads_k.size(); ++h) {
        for (Index i = first; i < first + count; ++i)
          block_.rows[block_.count++] = rows_ + h * head_rows_ + tile.rows[i];
      }
      for (ForwardRow* row : block_) {
        if (row->stage == ForwardRow::kWaiting) start(*row);
      }
      block_.columns = columns_seen(block_.rows, count, block_.keys);
      if (!task_.direct) look_ahead(tile, {first, first + count});
      products_.multiply_keys(block_);
      softmax<typename Products::Weight>(rules_, block_);
      products_.multiply_values(block_);
      for (ForwardRow* row : block_) {
        if (ends_within(*row, tile)) finish(*row);
      }
    }
  }

  // Those that see no key, and those whose last visible block was not selected.
  void finish_other_rows() {
    for (Index r = 0; r < count_; ++r) {
      if (rows_[r].stage == ForwardRow::kFinished) continue;
      if (r + kRowsAhead < count_)
        prefetch_row(problem_.out, slot_of(rows_[r + kRowsAhead]), rows_[r + kRowsAhead].head);
      if (rows_[r].stage == ForwardRow::kWaiting) start(rows_[r]);
      finish(rows_[r]);
    }
  }

  bool ends_within(const Row& row, const Tile& tile) const {
    return std::min(row.visible.end, task_.keys.end) <= tile.keys.end;
  }

  Slot slot_of(const Row& row) const { return {sequence_.q_row, sequence_.q_start + row.query}; }

  void start(ForwardRow& row) {
    // The memory of a finished row is still in cache.
    float* state = freed_count_ ? freed_[--freed_count_] : std::exchange(fresh_, fresh_ + state_floats_);
    row.stage = ForwardRow::kStarted;
    row.q = state;
    row.out = state + products_.query_words();
    row.total = row.out + products_.out_floats();
    row.max = std::numeric_limits<float>::lowest();
    std::fill(row.out, row.total + kLanes, 0.0f);
    products_.load_query(row);
  }

  void finish(ForwardRow& row) {
    products_.finish_row(row);
    const float total = sum_of(load(row.total));
    if (task_.partial < 0) {
      write_row(problem_, rules_, task_.sequence, row.query, row.head, row.out, row.max, total);
    } else {
      const Index floats = partial_floats(problem_);
      float* partial = std::copy_n(row.out, floats - 2, partials_ + (task_.partial + (&row - rows_)) * floats);
      partial[0] = row.max;
      partial[1] = total;
    }
    row.stage = ForwardRow::kFinished;
    freed_[freed_count_++] = static_cast<float*>(row.q);
  }

  // Lists what to fetch during a block: its outputs, the next block's queries, and its share of the next tile.
  void look_ahead(const Tile& tile, Range listed) {
    Prefetcher& ahead = block_.ahead;
    const Index all = tile.rows.size();
    const bool last_tile = tile.keys.end >= task_.keys.end, has_next = next_ && !next_->direct;
    ahead.clear();
    for (const ForwardRow* row : block_) {
      if (ends_within(*row, tile)) ahead.add(problem_.out, slot_of(*row), row->head);
    }
    // After a tile's last block come the rows that a later tile starts, or the next task's.
    for (Index i = listed.end; i < listed.end + kBlockRows; ++i) {
      const Index r = i < all ? tile.rows[i] : tile.rows[all - 1] + 1 + i - all;
      if (r < count_ && rows_[r].stage == ForwardRow::kWaiting) ahead.add(problem_.q, slot_of(rows_[r]), rows_[r].head);
    }
    if (last_tile && has_next && listed.end == all) {
      const Range queries = next_->queries;
      ahead.add_queries(problem_, problem_.sequences[next_->sequence], next_->heads_k.first,
                        queries.within({0, queries.first + ceil_div(kBlockRows, problem_.group())}));
    }
    if (!problem_.sparse() && (!last_tile || has_next)) {
      const Task& of = last_tile ? *next_ : task_;
      const Index from = last_tile ? of.keys.first : tile.keys.end;
      const Range keys = of.keys.within({from, from + Products::kTileKeys});
      ahead.add_keys(problem_, problem_.sequences[of.sequence], of.heads_k.first,
                     {from + keys.size() * listed.first / all, from + keys.size() * listed.end / all});
    }
    ahead.spread_over(ceil_div(block_.count, kTileRows) *
                      (ceil_div(block_.columns.size(), kPanel) + ceil_div(problem_.head_dim_v(), kPanel)));
  }

  const Problem& problem_;
  const Task &task_, *const next_;
  const Sequence& sequence_;
  float* const partials_;
  Scratch scratch_;
  Products products_;
  const ScoreRules rules_;
  const Index head_rows_, count_, state_floats_;
  ForwardRow* const rows_;
  float *fresh_, **const freed_;
  Index freed_count_ = 0;
  Block block_;
};

}  // namespace fac::FAC_ISA
