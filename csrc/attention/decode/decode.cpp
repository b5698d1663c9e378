// The forward pass when few rows meet each key, as in decode. Its speed is that of the memory, so it reads the cache in
// place and in the order that memory serves best: see kStreams. Tasks that are joined read their common tiles once.
#include <memory>
#include <new>
#include <optional>

#include "attention/decode/tile_products.h"
#include "attention/forward.h"
#include "attention/results.h"
#include "matmul/registers.h"

namespace fac::FAC_ISA {
namespace {

struct DecodeRow : Row {
  const ScoreRules* rules;
  float max;     // the largest score so far; a product if the rules are plain
  Floats total;  // its lanes add up to the sum of the weights so far
};

// One of the joined tasks. It lives in the Scratch.
struct Member {
  struct Destroy {
    void operator()(Member* member) const { member->~Member(); }
  };
  using Pointer = std::unique_ptr<Member, Destroy>;

  Member(const Problem& problem, const Task& task, Index first_row)
      : task(task),
        first_row(first_row),
        walk(problem, task.sequence, task.heads_k.first, task.queries, task.keys, kDecodeKeys, task.careful),
        tile(walk.next()) {}

  const Task& task;
  const Index first_row;  // among those of a head
  TileWalk walk;
  const Tile* tile;  // the next that it takes
  Pointer next;
};

// A tile, with the rows of all the members that take it.
struct Visit {
  Streams streams;
  Range keys;
  Index *rows, count;  // of the first head
  alignas(64) int32_t column_keys[kDecodeKeys];
};

Index rows_per_head(const Problem& problem, const Task* task) {
  return task ? task->queries.size() * problem.group() + rows_per_head(problem, task->joined) : 0;
}

class DecodePass {
 public:
  DecodePass(const Problem& problem, const Task& task, const Task* next)
      : problem_(problem),
        task_(task),
        next_(next && next->direct && !problem.sparse() ? next : nullptr),
        heads_(task.heads_k.size()),
        head_rows_(rows_per_head(problem, &task)),
        most_listed_(heads_ * std::min(head_rows_, kMostListedRows)),
        rows_(scratch_.take<DecodeRow>(heads_ * head_rows_)),
        listed_(scratch_.take<Index>(most_listed_ + 2 * head_rows_)),
        rescale_(scratch_.take<float>(most_listed_ + kLanes)),
        keys_(problem, task, problem.k, problem.k_scale, problem.head_dim(), scratch_),
        values_(problem, task, problem.v, problem.v_scale, problem.head_dim_v(), scratch_),
        scores_(problem, problem.q, keys_, heads_ * head_rows_, most_listed_, scratch_),
        outputs_(problem, values_, heads_ * head_rows_, most_listed_, scratch_) {
    if (problem.qv) value_scores_.emplace(problem, problem.qv, values_, heads_ * head_rows_, most_listed_, scratch_);
    for (int i = 0; i < 2; ++i) visits_[i].rows = listed_ + most_listed_ + i * head_rows_;
  }

  bool run(float* partials) {
    Member::Pointer* last = &members_;
    Index first_row = 0;
    for (const Task* task = &task_; task; task = task->joined, last = &(*last)->next) {
      last->reset(new (scratch_.take<Member>(1)) Member(problem_, *task, first_row));
      start_rows(**last);
      first_row += task->queries.size() * problem_.group();
    }
    Visit *visit = visits_, *following = visits_ + 1;
    for (plan(*visit); visit->count; std::swap(visit, following)) {
      plan(*following);
      run_tile(*visit, *following);
    }
    FiniteCheck finite;
    for (const Member* member = members_.get(); member; member = member->next.get())
      finish_rows(*member, partials, finite);
    return finite.passed();
  }

 private:
  void start_rows(const Member& member) {
    const Task& task = member.task;
    const Sequence& sequence = problem_.sequences[task.sequence];
    const Index group = problem_.group();
    ScoreRules* const rules = scratch_.take<ScoreRules>(heads_);
    for (Index head_k = 0; head_k < heads_; ++head_k) {
      new (rules + head_k) ScoreRules(problem_, task.sequence, task.heads_k.first + head_k);
      const Index first_head = (task.heads_k.first + head_k) * group;
      Index r = head_k * head_rows_ + member.first_row;
      for (Index query = task.queries.first; query < task.queries.end; ++query) {
        for (Index head = first_head; head < first_head + group; ++head, ++r) {
          DecodeRow& row = rows_[r];
          row.rules = rules + head_k;
          row.rules->describe(row, query, head);
          row.max = std::numeric_limits<float>::lowest();
          row.total = Floats{};
          const Slot slot{sequence.q_row, sequence.q_start + query};
          // Another core may hold the output, and a short sequence would wait as long for it as for its keys.
          const Tensor& out = problem_.out;
          for (Index byte = 0; task.partial < 0 && byte < out.shape[3] * out.stride[3]; byte += 64)
            __builtin_prefetch(out.at(slot.row, slot.token, head) + byte, 1);
          scores_.load_query(r, slot, head, head_k, row.rules->scale);
          if (value_scores_) value_scores_->load_query(r, slot, head, head_k, row.rules->scale);
        }
      }
    }
  }

  void finish_rows(const Member& member, float* partials, FiniteCheck& finite) {
    const Task& task = member.task;
    const Index count = task.queries.size() * problem_.group();
    for (Index head_k = 0; head_k < heads_; ++head_k) {
      const Index first = head_k * head_rows_ + member.first_row;
      const RowWriter writer(problem_, *rows_[first].rules, task.sequence, task.heads_k.first + head_k);
      for (Index i = 0, r = first; i < count; ++i, ++r) {
        const DecodeRow& row = rows_[r];
        const float total = sum_of(row.total);
        finite.add(outputs_.out(r), values_.padded_channels);
        // An empty sequence's scales may be NaN.
        const float* values = total == 0 ? outputs_.out(r) : outputs_.finish_row(r, head_k);
        task.partial < 0 ? writer.write(row.query, row.head, values, row.max, total)
                         : write_partial(problem_, partials, task.partial + head_k * count + i, values, row.max, total);
      }
    }
  }

  // Takes the earliest of the members' tiles. After the last, it finds what this thread will probably read next.
  void plan(Visit& visit) {
    Member* first = nullptr;
    for (Member* member = members_.get(); member; member = member->next.get()) {
      if (member->tile && (!first || member->tile->keys.first < first->tile->keys.first)) first = member;
    }
    visit.count = 0;
    if (!first) {
      const Task& task = next_ ? *next_ : task_;
      const Index end = next_ ? round_down(task.keys.first, kDecodeKeys) + kDecodeKeys : 0;
      return visit.streams.locate(problem_, problem_.sequences[task.sequence], task.keys.within({0, end}));
    }
    const Range keys = visit.keys = first->tile->keys;
    visit.streams.locate(problem_, problem_.sequences[first->task.sequence], *first->tile);
    visit.streams.list_keys(*first->tile, visit.column_keys);
    for (Member* member = members_.get(); member; member = member->next.get()) {
      const bool same_keys =
          member->tile && member->tile->keys.first == keys.first && member->tile->keys.end == keys.end;
      const bool same_pages = keys.end <= std::min(member->task.common_keys, first->task.common_keys);
      if (member != first && !(same_keys && same_pages)) continue;
      for (const Index row : member->tile->rows) visit.rows[visit.count++] = member->first_row + row;
      member->tile = member->walk.next();
    }
  }

  void run_tile(const Visit& visit, const Visit& following) {
    keys_.start_tile(visit.streams);
    values_.start_tile(visit.streams);
    keys_.followed_by(values_);
    values_.followed_by(following.streams, (following.count || !next_ ? task_ : *next_).heads_k.first);
    const Index columns = visit.streams.padded_columns();
    for (Index first = 0, count; first < visit.count; first += count) {
      count = next_rows<kMostListedRows>(visit.count - first);
      for (Index head = 0, n = 0; head < heads_; ++head) {
        for (Index i = first; i < first + count; ++i) listed_[n++] = head * head_rows_ + visit.rows[i];
      }
      run_rows({listed_, heads_, count, columns}, {visit.keys, visit.column_keys}, first == 0);
    }
  }

  void run_rows(const Listed& listed, const ColumnKeys& keys, bool prefetches) {
    scores_.multiply(listed, prefetches);
    if (value_scores_) value_scores_->multiply(listed, prefetches);
    // Few heads at a time, whose lines stay in L1.
    for (Index first = 0, step = ceil_div(kLanes, listed.per_head); first < listed.heads; first += step) {
      const Range heads{first, std::min(first + step, listed.heads)};
      for (Index head = heads.first; head < heads.end; ++head) {
        scores_.finish_head(listed, head);
        if (value_scores_) value_scores_->finish_head(listed, head);
      }
      for (Index i = heads.first * listed.per_head, end = heads.end * listed.per_head; i < end; i += kLanes)
        softmax({i, std::min<Index>(i + kLanes, end)}, keys, listed.columns);
      for (Index head = heads.first; head < heads.end; ++head) outputs_.set_weights(listed, head, scores_.line(0));
    }
    outputs_.multiply(listed, scores_.line(0), rescale_, prefetches && !value_scores_);
  }

  // Turns the products of up to kLanes listed rows into weights. One vector holds all their maxima.
  __attribute__((noinline)) void softmax(Range listed, const ColumnKeys& keys, Index columns) {
    Floats peaks[kLanes];
    alignas(64) float before[kLanes] = {}, to_log2[kLanes] = {}, after[kLanes];
    for (Index n = 0; n < listed.size(); ++n) {
      const DecodeRow& row = rows_[listed_[listed.first + n]];
      before[n] = row.max, to_log2[n] = row.rules->to_log2;
    }
    for (Index n = 0; n < kLanes; ++n) peaks[n] = n < listed.size() ? score(listed.first + n, keys, columns) : Floats{};
    store(after, maximum(fold_each(peaks, kMaximum), load(before)));
    store(rescale_ + listed.first, exp2((load(before) - load(after)) * load(to_log2)));
    for (Index i = listed.first; i < listed.end; ++i) {
      DecodeRow& row = rows_[listed_[i]];
      row.max = after[i - listed.first];
      row.rules->coarse ? exponentiate<true>(i, keys, columns) : exponentiate<false>(i, keys, columns);
    }
  }

  // Turns a listed row's products into scores, and returns the largest in each lane.
  FAC_INLINE Floats score(Index i, ColumnKeys keys, Index columns) const {
    const DecodeRow& row = rows_[listed_[i]];
    float* line = scores_.line(i);
    for (Index j = 0; value_scores_ && j < columns; j += kLanes)
      store(line + j, load(line + j) + load(value_scores_->line(i) + j));
    row.rules->score(row, keys, {0, columns}, line);
    if (keys.listed[columns - 1] < 0 || row.keys.first > keys.all.first || row.keys.end < keys.all.end) {
      const Words first = splat(uint32_t(row.keys.first)), count = splat(uint32_t(row.keys.size()));
      for (Index j = 0; j < columns; j += kLanes)
        store(line + j, Words(load(keys.listed + j)) - first < count ? load(line + j) : -kInfinity);
    }
    Floats even = splat(-kInfinity), odd = even;
    for (Index j = 0; j < columns; j += 2 * kLanes)
      even = maximum(load(line + j), even), odd = maximum(load(line + j + kLanes), odd);
    return maximum(even, odd);
  }

  // Turns a listed row's scores into weights.
  template <bool Coarse>
  FAC_INLINE void exponentiate(Index i, ColumnKeys keys, Index columns) {
    DecodeRow& row = rows_[listed_[i]];
    const ScoreRules& rules = *row.rules;
    float* line = scores_.line(i);
    const Floats max = splat(row.max), to_log2 = splat(rules.to_log2);
    Floats total{};
    const auto step = [&](auto count, Index j) FAC_LAMBDA {
      constexpr int kCount = count();
      Floats weights[kCount];
      set_each(weights, [&](int n) FAC_LAMBDA { return (load(line + j + n * kLanes) - max) * to_log2; });
      exp2_each<Coarse>(weights);
      FAC_UNROLL
      for (int n = 0; n < kCount; ++n) total += weights[n], store(line + j + n * kLanes, weights[n]);
    };
    Index j = 0;
    for (; j + 4 * kLanes <= columns; j += 4 * kLanes) step(Fixed<4>(), j);
    if (j < columns) step(Fixed<2>(), j);
    row.total = row.total * rescale_[i] + total;
    for (Index j = 0; rules.dropout && j < columns; j += kLanes) {
      store(line + j, rules.dropout.kept(row.dropout_hash, keys.from(j)) ? load(line + j) : 0);
    }
  }

  const Problem& problem_;
  const Task &task_, *const next_;
  const Index heads_, head_rows_, most_listed_;
  Scratch scratch_;
  DecodeRow* const rows_;
  Index* const listed_;
  float* const rescale_;  // what the earlier tiles' sums shrink by, for each listed row
  Stored keys_, values_;
  KeyProducts scores_;
  std::optional<KeyProducts> value_scores_;  // of qv
  ValueProducts outputs_;
  Member::Pointer members_;
  Visit visits_[2];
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
