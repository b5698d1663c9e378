// A task of the forward pass in which many rows meet each key. For each head, each tile of keys and each block of rows:
// multiply, softmax, multiply.
#pragma once

#include "attention/prefill/long_sums.h"
#include "attention/prefill/rounded.h"
#include "attention/results.h"
#include "attention/tiles.h"

namespace fac::FAC_ISA {

// A row is read just before its first tile and written just after its last, so that memory works while we multiply.
template <class Word>
class PrefillPass {
  static constexpr bool kRounds = std::is_same_v<Word, Int16Pair>;
  using Keys = std::conditional_t<kRounds, RoundedKeys<Word>, PackedKeys<Word>>;
  using Values = std::conditional_t<kRounds, RoundedValues<Word>, PackedValues<Word>>;

 public:
  // `next` is the task that this thread will probably run after this one, if any.
  static bool run(const Problem& problem, const Task& task, const Task* next, float* partials) {
    [[maybe_unused]] const typename Engine<Word>::Session session{};
    PrefillPass pass(problem, task, partials);
    for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
      const bool last = head_k + 1 == task.heads_k.end;
      pass.next_ = !last ? &task : next && !next->direct ? next : nullptr;
      pass.next_head_k_ = !last ? head_k + 1 : next ? next->heads_k.first : 0;
      pass.run_head(head_k);
    }
    return pass.finite_.passed();
  }

 private:
  PrefillPass(const Problem& problem, const Task& task, float* partials)
      : problem_(problem),
        task_(task),
        sequence_(problem.sequences[task.sequence]),
        partials_(partials),
        group_(problem.group()),
        count_(task.queries.size() * group_),
        reader_(problem, sequence_, scratch_),
        keys_(reader_, kTileKeys<Word>, scratch_),
        values_(reader_, kTileKeys<Word>, scratch_),
        long_sums_(problem, task, count_, scratch_),
        query_words_(round_up(keys_.query_words(), kLanes)),
        state_floats_(spread_stride(query_words_ + reader_.value_floats())),
        rows_(scratch_.take<PrefillRow>(count_)),
        fresh_(scratch_.take<float>(count_ * state_floats_)),
        freed_(scratch_.take<float*>(count_)),
        walk_(problem, task.sequence, task.heads_k.first, task.queries, task.keys, kTileKeys<Word>, task.careful) {
    block_.lines = scratch_.take<float>(kRowsPerBlock * kLine);
  }

  void run_head(Index head_k) {
    const ScoreRules rules(problem_, task_.sequence, head_k);
    head_k_ = head_k;
    PrefillRow* row = rows_;
    for (Index query = task_.queries.first; query < task_.queries.end; ++query) {
      for (Index head = head_k * group_; head < (head_k + 1) * group_; ++head, ++row) {
        rules.describe(*row, query, head);
        row->stage = PrefillRow::kWaiting;
        row->max = std::numeric_limits<float>::lowest();
        row->total = 0;
      }
    }
    finished_ = 0;
    if (head_k > task_.heads_k.first) walk_.restart(head_k);
    for (const Tile *tile = walk_.next(), *following; tile; tile = following) {
      following = walk_.next();
      run_tile(rules, *tile, following);
    }
    if (finished_ < count_) finish_other_rows(rules);
  }

  void run_tile(const ScoreRules& rules, const Tile& tile, const Tile* following) {
    reader_.start_tile(head_k_, tile);
    keys_.pack();
    values_.pack();
    for (Index first = 0, listed = tile.rows.size(); first < listed; first += block_.count) {
      gather_block(rules, tile, {first, std::min(first + kRowsPerBlock, listed)});
      look_ahead(tile, following, {first, first + block_.count});
      if constexpr (kRounds) {
        keys_.multiply_into(block_, rules.scale);
      } else {
        keys_.multiply_into(block_);
      }
      softmax<Word>(rules, block_);
      values_.add_to_outputs(block_);
      PrefillRow* ended[kRowsPerBlock];
      Index ending = 0;
      for (Index i = 0, count = block_.count, end = ending_at(tile); i < count; ++i) {
        PrefillRow& row = *(ended[ending] = block_.rows[i]);
        row.max = block_.max[i];
        row.total = row.total * block_.rescale[i] + block_.total[i];
        ending += row.keys.end <= end;
      }
      if (ending) finish(rules, ended, ending);
    }
  }

  void gather_block(const ScoreRules& rules, const Tile& tile, Range listed) {
    PrefillRow* started[kRowsPerBlock];
    Index starting = 0;
    const Range keys = tile.keys;
    Range columns{tile.count, 0};
    for (Index i = 0; i < listed.size(); ++i) {
      const Index number = tile.rows[listed.first + i];
      PrefillRow& row = rows_[number];
      if (row.stage == PrefillRow::kWaiting) {
        started[starting++] = &row;
      } else if (long_sums_) {
        long_sums_.enter(number, row, keys.first, rules.to_log2);
      }
      const Range seen = columns_seen(row, tile);
      columns = {std::min(columns.first, seen.first), std::max(columns.end, seen.end)};
      block_.rows[i] = &row;
      block_.seen[i] = seen;
      block_.max[i] = row.max;
      store(block_.line(i) + kPeaks, splat(-kInfinity));
    }
    block_.count = listed.size();
    block_.keys = keys_of(tile);
    block_.columns = columns;
    if (!starting) return;
    start(started, starting, keys.first);
    keys_.load_queries(started, starting);
  }

  // Those that see no key, and those whose last visible block was not selected.
  void finish_other_rows(const ScoreRules& rules) {
    for (Index r = 0; r < count_; ++r) {
      PrefillRow* const row = rows_ + r;
      if (row->stage == PrefillRow::kWaiting) start(&row, 1, 0);
      if (row->stage == PrefillRow::kStarted) finish(rules, &row, 1);
    }
  }

  // This tile is the last of the rows whose keys end here or earlier.
  FAC_INLINE Index ending_at(const Tile& tile) const {
    return task_.keys.end <= tile.keys.end ? sequence_.seqlen_k : tile.keys.end;
  }

  __attribute__((noinline)) void start(PrefillRow* const* rows, Index count, Index key) {
    const Index query_words = query_words_, floats = reader_.value_floats();
    // The memory of a finished row is still in cache.
    const Index reused = std::min(count, freed_count_);
    float *const *const freed = freed_ + (freed_count_ -= reused), *const fresh = fresh_;
    for (Index i = 0, stride = state_floats_; i < count; ++i) {
      float* const state = i < reused ? freed[i] : fresh + (i - reused) * stride;
      PrefillRow& row = *rows[i];
      row.stage = PrefillRow::kStarted;
      row.q = state;
      row.out = state + query_words;
      clear_floats(state + query_words, floats);
    }
    fresh_ += (count - reused) * state_floats_;
    for (Index i = 0; long_sums_ && i < count; ++i) long_sums_.start(rows[i] - rows_, key);
  }

  __attribute__((noinline)) void finish(const ScoreRules& rules, PrefillRow* const* rows, Index count) {
    for (Index i = 0; long_sums_ && i < count; ++i) long_sums_.finish(rows[i] - rows_, *rows[i], rules.to_log2);
    const RowWriter writer(problem_, rules, task_.sequence, head_k_);
    const Index floats = reader_.value_floats(), partial = task_.partial;
    float** const freed = freed_ + freed_count_;
    FiniteCheck finite = finite_;
    for (Index i = 0; i < count; ++i) {
      PrefillRow& row = *rows[i];
      finite.add(row.out, floats);
      if (partial < 0) {
        writer.write(row.query, row.head, row.out, row.max, row.total);
      } else {
        const Index number = (head_k_ - task_.heads_k.first) * count_ + (&row - rows_);
        write_partial(problem_, partials_, partial + number, row.out, row.max, row.total);
      }
      row.stage = PrefillRow::kFinished;
      freed[i] = static_cast<float*>(row.q);
    }
    finite_ = finite, freed_count_ += count, finished_ += count;
  }

  // Lists what to fetch during a block: its outputs, the next block's queries, and its share of the next tile.
  void look_ahead(const Tile& tile, const Tile* following, Range listed) {
    Prefetcher& ahead = block_.ahead;
    const Index all = tile.rows.size();
    ahead.clear();
    const TokenRows outs(problem_.out, sequence_), queries(problem_.q, sequence_);
    const Index out_bytes = prefetched_bytes(problem_.out), query_bytes = prefetched_bytes(problem_.q);
    for (Index i = 0, count = block_.count, end = ending_at(tile); i < count; ++i) {
      const PrefillRow& row = *block_.rows[i];
      if (row.keys.end <= end) ahead.add(outs.at(row.query, row.head), out_bytes);
    }
    if (const Tile* of = listed.end < all ? &tile : following) {
      const Index first = listed.end < all ? listed.end : 0,
                  end = std::min<Index>(first + kRowsPerBlock, of->rows.size());
      const bool masked = !problem_.dense_masks.empty() && !of->gathered;
      const PrefillRow* const rows = rows_;
      for (const int32_t *number = of->rows.data() + first, *const last = of->rows.data() + end; number < last;
           ++number) {
        const PrefillRow& row = rows[*number];
        if (row.stage == PrefillRow::kWaiting) {
          ahead.add(queries.at(row.query, row.head), query_bytes);
        } else {
          ahead.add(row.q, 4 * query_words_);
        }
        if (masked && has_holes(row, keys_of(*of))) ahead.add_masks(problem_, task_.sequence, row, of->keys);
      }
    } else if (next_) {
      const TokenRows later(problem_.q, problem_.sequences[next_->sequence]);
      const Index count = std::min(kRowsPerBlock, next_->queries.size() * group_);
      for (Index i = 0, query = next_->queries.first, g = 0; i < count; ++i) {
        ahead.add(later.at(query, next_head_k_ * group_ + g), query_bytes);
        if (++g == group_) g = 0, ++query;
      }
    }
    const auto share_of = [&](Range keys) -> Range {
      return {keys.first + keys.size() * listed.first / all, keys.first + keys.size() * listed.end / all};
    };
    if (following && following->gathered) {
      const Range share = share_of({0, following->count});
      ahead.add_keys(problem_, sequence_, head_k_, following->chosen + share.first, share.size());
    } else if (following) {
      ahead.add_keys(problem_, sequence_, head_k_, share_of(following->keys));
    } else if (next_ && !problem_.sparse()) {
      const Range keys = next_->keys.within({0, next_->keys.first + kTileKeys<Word>});
      ahead.add_keys(problem_, problem_.sequences[next_->sequence], next_head_k_, share_of(keys));
    }
    ahead.spread_over(ceil_div(block_.count, kTileRows) *
                      (ceil_div(block_.columns.size(), kPanel) + ceil_div(problem_.head_dim_v(), kPanel)));
  }

  const Problem& problem_;
  const Task& task_;
  const Sequence& sequence_;
  float* const partials_;
  const Index group_, count_;  // the rows of one head
  Scratch scratch_;
  Reader reader_;
  Keys keys_;
  Values values_;
  const LongSums long_sums_;
  const Index query_words_, state_floats_;
  PrefillRow* const rows_;
  float *fresh_, **const freed_;
  TileWalk walk_;
  Index freed_count_ = 0, finished_ = 0, head_k_ = 0, next_head_k_ = 0;
  const Task* next_ = nullptr;  // with next_head_k_, what follows this head
  RowBlock block_;
  FiniteCheck finite_;
};

}  // namespace fac::FAC_ISA
