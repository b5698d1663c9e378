// The backward pass. It recomputes each tile's weights from the LSE, so nothing quadratic is stored.
#include <cmath>
#include <optional>
#include <utility>

#include "attention/backward/sums.h"
#include "matmul/registers.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {
namespace {

// A weight is 2^((score - base) * to_log2 + offset), where the score is a product if the rules are plain.
struct Normalizer {
  float base, offset;
  float delta;  // out . dout, which is the weighted mean of dout . v
};

// A row's largest score so far, and its sums of the weights, alone and times dout . v and that product's magnitude.
struct Recount {
  float max = std::numeric_limits<float>::lowest(), total = 0, weighted = 0, magnitudes = 0;
};

struct BackwardRow : Row {
  Normalizer normalizer;
  float lse;
};

// A row of sums holds dk and then dv, or dq and then its Normalizer. An odd number of cache lines spreads over all
// sets.
Index k_floats(const Problem& problem) { return round_up(problem.head_dim(), 16); }
Index key_floats(const Problem& problem) { return (k_floats(problem) + round_up(problem.head_dim_v(), 16)) | 16; }
Index query_floats(const Problem& problem) { return k_floats(problem) + 16; }

void clear(float* sums, Index count) { std::fill_n(sums, count, 0.0f); }

void write_keys(const Problem& p, const Sequence& sequence, Index head_k, Range keys, const float* sums) {
  const Index stride = key_floats(p), dv = k_floats(p);
  for (Index token = sequence.k_start + keys.first; token < sequence.k_start + keys.end; ++token, sums += stride) {
    store_row(p.dk, p.dk.at(sequence.k_row, token, head_k), p.head_dim(), sums, 1);
    store_row(p.dv, p.dv.at(sequence.k_row, token, head_k), p.head_dim_v(), sums + dv, 1);
  }
}

class BackwardPass {
 public:
  BackwardPass(const Problem& problem, BackwardSchedule& schedule, const BackwardTask& task, MakeProducts make,
               bool careful)
      : problem_(problem),
        schedule_(schedule),
        task_(task),
        sequence_(problem.sequences[task.sequence]),
        most_rows_(task.chunk_queries * problem.group()),
        shares_keys_(task.key_sums >= 0),
        careful_(careful),
        rows_(scratch_.take<BackwardRow>(most_rows_)),
        dq_{scratch_.take<float>(most_rows_ * query_floats(problem)), query_floats(problem)},
        dq_part_{scratch_.take<float>(most_rows_ * dq_.stride), dq_.stride},
        dkv_{shares_keys_ ? schedule.key_sums(task.key_sums)
                          : scratch_.take<float>(sequence_.seqlen_k * key_floats(problem)),
             key_floats(problem)},
        dkv_part_{scratch_.take<float>(kBackwardKeys * dkv_.stride), dkv_.stride},
        weights_(scratch_.take<float>(kBackwardRows * kBackwardLine)),
        dscores_(scratch_.take<float>(kBackwardRows * kBackwardLine)),
        staged_(scratch_.take<float>(dkv_.stride + round_up(problem.head_dim_v(), kLanes))),
        products_(*make(problem, sequence_, most_rows_, scratch_)) {
    if (problem.gathers(sequence_)) chosen_.emplace(problem, sequence_, task.chunk_queries, dkv_.stride, scratch_);
  }

  // Returns whether dq was finite.
  bool run() {
    const Index step = task_.chunk_queries;
    if (shares_keys_ || chosen_ || task_.queries.size() > step) clear(dkv_part_[0], kBackwardKeys * dkv_.stride);
    if (task_.keys.end > round_down(task_.keys.first, task_.part_keys) + task_.part_keys)
      clear(dq_part_[0], most_rows_ * dq_.stride);
    for (head_k_ = task_.heads_k.first; head_k_ < task_.heads_k.end; ++head_k_) {
      const ScoreRules rules(problem_, task_.sequence, head_k_);
      if (!shares_keys_) clear(dkv_[0], sequence_.seqlen_k * dkv_.stride);
      for (Index end = task_.queries.end; end > task_.queries.first; end = queries_.first) {
        queries_ = {round_down(end - 1, step), end};
        run_chunk(rules);
      }
      if (!shares_keys_) write_keys(problem_, sequence_, head_k_, task_.keys, dkv_[0]);
    }
    return finite_.passed();
  }

 private:
  // From this size on, the rounding of the LSE and of the scores would show in the weights.
  static constexpr float kLargeLse = 256;

  void run_chunk(const ScoreRules& rules) {
    const Range seen = problem_.visible_keys(sequence_, queries_), keys = seen.within(task_.keys);
    const SumRows shared{task_.query_sums < 0 ? nullptr : schedule_.query_sums(task_.query_sums), dq_.stride};
    if (load_rows(rules) >= kLargeLse) normalize_afresh(rules, seen, shared);
    clear(dq_[0], count_ * dq_.stride);
    if (problem_.dbias && !problem_.dbias.stride[2] && !problem_.dbias.stride[3])  // all of a head adds to one entry
      schedule_.wait_for(task_.before_keys, BackwardSchedule::kFinished);
    // The first part is summed where it would be added.
    bool first = true;
    for_each_part(keys, [&](TileWalk& walk) {
      while (const Tile* tile = walk.next()) run_tile(rules, *tile, first ? dq_ : dq_part_);
      if (!std::exchange(first, false)) move_sums(dq_part_[0], dq_[0], count_ * dq_.stride);
    });
    schedule_.wait_for(task_.before_keys, task_.keys.end);
    if (chosen_) chosen_->move_to(dkv_);
    schedule_.report(task_, BackwardSchedule::kFinished - 1);
    if (shared.data) {
      schedule_.wait_for(task_.before_queries, BackwardSchedule::kFinished);
      move_sums(dq_[0], shared[0], count_ * dq_.stride);
      if (keys.end < seen.end) return;
    }
    for (Index r = 0; r < count_; ++r) {
      const float* dq = shared.data ? shared[r] : dq_[r];
      finite_.add(dq, problem_.head_dim());
      store_row(problem_.dq, address(problem_.dq, rows_[r]), problem_.head_dim(), dq, 1);
    }
  }

  char* address(const Tensor& x, const Row& row) const {
    return x.at(sequence_.q_row, sequence_.q_start + row.query, row.head);
  }

  // Returns the largest finite magnitude of their LSE.
  float load_rows(const ScoreRules& rules) {
    const Problem& p = problem_;
    const Index group = p.group(), channels = p.head_dim_v();
    count_ = 0;
    for (Index query = queries_.first; query < queries_.end; ++query) {
      for (Index head = head_k_ * group; head < (head_k_ + 1) * group; ++head)
        rules.describe(rows_[count_++], query, head);
    }
    products_.load_rows(sequence_, head_k_, queries_);
    const double to_score = rules.plain ? rules.scale : 1, from_score = 1 / to_score;
    float *out = staged_, *dout = staged_ + round_up(channels, kLanes), largest = 0;
    for (BackwardRow* row = rows_; row < rows_ + count_; ++row) {
      for (const Tensor* x : {&p.out, &p.dout}) {
        prefetch_after(*x, group, row - rows_, count_, [&](Index r) FAC_LAMBDA { return address(*x, rows_[r]); });
      }
      load_row(p.out, address(p.out, *row), channels, out);
      load_row(p.dout, address(p.dout, *row), channels, dout);
      const float delta = dot(out, dout, channels);
      row->lse = read<float>(p.lse.at(0, sequence_.q_row, row->head, sequence_.q_start + row->query));
      const float base = row->lse * from_score;
      row->normalizer = std::isinf(row->lse) ? Normalizer{0, -kInfinity, delta}
                                             : Normalizer{base, float((base * to_score - row->lse) * kLog2E), delta};
      if (std::isfinite(row->lse)) largest = std::max(largest, std::abs(row->lse));
    }
    return largest;
  }

  static FAC_INLINE float dot(const float* a, const float* b, Index channels) {
    Floats sum{};
    for (Index c = 0; c < channels; c += kLanes) sum += load(a + c) * load(b + c);
    return sum_of(sum);
  }

  template <class Body>
  FAC_INLINE void for_each_part(Range keys, Body body) const {
    const Index step = task_.part_keys;
    for (Index first = round_down(keys.first, step); keys.size() && first < keys.end; first += step) {
      TileWalk walk(problem_, task_.sequence, head_k_, queries_, keys.within({first, first + step}), kBackwardKeys,
                    careful_);
      body(walk);
    }
  }

  // Calls body(block) with q . k and dout . v in the block's lines.
  template <class Body>
  FAC_INLINE void for_each_block(const ScoreRules& rules, const Tile& tile, Body body) {
    tile.locate(problem_, sequence_, slots_);
    products_.load_keys(slots_, tile.count, rules.scale);
    for (Index first = 0, listed = tile.rows.size(), count; first < listed; first += count) {
      count = next_rows<kBackwardRows>(listed - first);
      BackwardBlock block{tile.rows.data() + first, count, {kBackwardKeys, 0}, weights_, dscores_};
      for (Index i = 0; i < count; ++i) {
        const Range seen = columns_seen(rows_[block.rows[i]], tile);
        block.columns = {std::min(block.columns.first, seen.first), std::max(block.columns.end, seen.end)};
      }
      products_.multiply_tokens(block);
      body(block);
    }
  }

  void run_tile(const ScoreRules& rules, const Tile& tile, SumRows dq) {
    // The first chunk of a task that has its grid to itself is summed where it would be added.
    const bool in_place = !shares_keys_ && queries_.end == task_.queries.end;
    const SumRows dk{in_place && !chosen_ ? dkv_[tile.keys.first] : dkv_part_[0], dkv_.stride},
        dv{dk[0] + k_floats(problem_), dk.stride};
    // Chunks that add to the same row of dbias do so in the order of dk.
    if (problem_.dbias && !problem_.dbias.stride[2]) schedule_.wait_for(task_.before_keys, tile.keys.end);
    for_each_block(rules, tile, [&](const BackwardBlock& block) {
      rules.coarse ? differentiate<true>(rules, block, tile) : differentiate<false>(rules, block, tile);
      products_.add_gradients(block, dq, dk, dv);
    });
    if (tile.continued) return;
    if (chosen_) {
      float* totals[kBackwardKeys];
      for (Index n = 0; n < tile.count; ++n) totals[n] = in_place ? dkv_[tile.chosen[n]] : chosen_->of(tile.chosen[n]);
      scatter_sums(dk, totals, tile.count);
    } else if (!in_place) {
      schedule_.wait_for(task_.before_keys, tile.keys.end);
      move_sums(dk[0], dkv_[tile.keys.first], tile.count * dk.stride);
      schedule_.report(task_, tile.keys.end);
    }
  }

  // Turns q . k into the weights after dropout, and dout . v into the gradients of q . k.
  template <bool Coarse>
  __attribute__((noinline)) void differentiate(const ScoreRules& rules, const BackwardBlock& block,
                                               const Tile& tile) const {
    const Range columns = widened(block.columns, kLanes), padded = widened(block.columns, 2 * kLanes);
    const ColumnKeys keys = keys_of(tile);
    const Floats to_log2 = splat(rules.to_log2), scale = splat(rules.scale);
    const bool plain = rules.plain && !rules.dropout;
    alignas(64) float derivatives[kBackwardKeys], dbias[kBackwardKeys];
    for (Index j = columns.first; j < columns.end; j += kLanes) store(derivatives + j, scale);
    for (Index i = 0; i < block.count; ++i) {
      const BackwardRow& row = rows_[block.rows[i]];
      float *weights = block.weights + i * kBackwardLine, *dscores = block.dscores + i * kBackwardLine;
      rules.score(row, keys, columns, weights, derivatives);
      const Floats base = splat(row.normalizer.base), offset = splat(row.normalizer.offset),
                   delta = splat(row.normalizer.delta);
      const auto step = [&](auto is_plain, auto count, Index first) FAC_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        Floats found[kCount];
        // Rounding can lift a score above its LSE.
        set_each(found, [&](int n) FAC_LAMBDA {
          return minimum(Floats{}, (load(weights + first + n * kLanes) - base) * to_log2 + offset);
        });
        exp2_each<Coarse>(found);
        FAC_UNROLL
        for (int n = 0; n < kCount; ++n) {
          const Index j = first + n * kLanes;
          if constexpr (decltype(is_plain)::value) {
            store(weights + j, found[n]);
            store(dscores + j, found[n] * scale * (load(dscores + j) - delta));
          } else {
            Floats keep = splat(1.0f);
            if (rules.dropout)
              keep = rules.dropout.kept(row.dropout_hash, keys.from(j)) ? splat(rules.dropout.survivor_scale) : 0;
            const Ints hidden = load(weights + j) == -kInfinity;  // then any of the factors may be NaN
            const Floats dscore = found[n] * (load(dscores + j) * keep - delta);
            store(weights + j, hidden ? 0 : found[n] * keep);
            store(dscores + j, hidden ? 0 : dscore * load(derivatives + j));
            store(dbias + j, hidden ? 0 : dscore);
          }
        }
      };
      const auto run = [&](auto is_plain) FAC_LAMBDA {
        Index j = columns.first;
        for (; j + 4 * kLanes <= columns.end; j += 4 * kLanes) step(is_plain, Fixed<4>(), j);
        for (; j < columns.end; j += kLanes) step(is_plain, Fixed<1>(), j);
      };
      plain && !has_holes(row, keys) ? run(std::true_type()) : run(std::false_type());
      mask(weights, padded, columns_seen(row, tile), 0);
      mask(dscores, padded, columns_seen(row, tile), 0);
      if (problem_.dbias) add_to_dbias(problem_, task_.sequence, row, tile, dbias);
    }
  }

  // Large scores round otherwise here than they did in the forward pass, and their LSE is coarse too, so the weights
  // would not add up to 1. The first task of a chunk sums them again, and leaves what it finds for the others.
  void normalize_afresh(const ScoreRules& rules, Range keys, SumRows shared) {
    const Index place = k_floats(problem_);
    if (task_.before_queries >= 0) {
      schedule_.wait_for(task_.before_queries, BackwardSchedule::kFinished);
      for (Index r = 0; r < count_; ++r) rows_[r].normalizer = read<Normalizer>(shared[r] + place);
      return;
    }
    // dq_ is free until the chunk starts.
    for (Index r = 0; r < count_; ++r) store(dq_[r], Recount{});
    float longest_key = 0;
    for_each_part(keys, [&](TileWalk& walk) {
      while (const Tile* tile = walk.next()) {
        for_each_block(rules, *tile, [&](const BackwardBlock& block) { sum_weights(rules, block, *tile); });
        for (Index n = 0; n < tile->count; ++n) {
          longest_key =
              std::max(longest_key, length_of(problem_.k, problem_.k.at(slots_[n].row, slots_[n].token, head_k_)));
        }
      }
    });
    for (Index r = 0; r < count_; ++r) {
      BackwardRow& row = rows_[r];
      const auto [max, total, weighted, magnitudes] = read<Recount>(dq_[r]);
      const double lse = max * double(rules.plain ? rules.scale : 1) + std::log(total);
      const double products =
          double(length_of(problem_.q, address(problem_.q, row))) * longest_key * std::abs(rules.scale);
      // An LSE that is larger than rounding can explain also covers a sink, or the keys of another call.
      const double rounding = 0x1p-21 * products + 0x1p-20 * std::abs(lse);
      if (std::isfinite(row.lse) && total > 0 && row.lse - lse <= rounding) {
        // The gradients of a row's scores add up to 0 only with a delta from these same weights. A caller may also
        // pass an `out` that is not theirs, to differentiate the LSE.
        const float given = row.normalizer.delta;
        const bool theirs = std::abs(weighted - given * total) <= rounding * magnitudes;
        row.normalizer = {max, -std::log2(total), theirs ? weighted / total : given};
      }
      if (shared.data) store(shared[r] + place, row.normalizer);
    }
  }

  void sum_weights(const ScoreRules& rules, const BackwardBlock& block, const Tile& tile) const {
    const Range columns = widened(block.columns, kLanes);
    const ColumnKeys keys = keys_of(tile);
    for (Index i = 0; i < block.count; ++i) {
      const Row& row = rows_[block.rows[i]];
      float *line = block.weights + i * kBackwardLine, *products = block.dscores + i * kBackwardLine;
      rules.score(row, keys, columns, line);
      mask(line, columns, columns_seen(row, tile), -kInfinity);
      const Recount before = read<Recount>(dq_[block.rows[i]]);
      Floats largest = splat(before.max), total{}, weighted{}, magnitudes{};
      for (Index j = columns.first; j < columns.end; j += kLanes) largest = maximum(load(line + j), largest);
      const float max = fold(largest, kMaximum), shrink = std::exp2((before.max - max) * rules.to_log2);
      for (Index j = columns.first; j < columns.end; j += kLanes) {
        const Floats weights = exp2((load(line + j) - max) * rules.to_log2);
        Floats terms = load(line + j) == -kInfinity ? 0 : weights * load(products + j);
        if (rules.dropout)
          terms = rules.dropout.kept(row.dropout_hash, keys.from(j)) ? terms * rules.dropout.survivor_scale : 0;
        total += weights, weighted += terms, magnitudes += maximum(terms, -terms);
      }
      store(dq_[block.rows[i]],
            Recount{max, before.total * shrink + sum_of(total), before.weighted * shrink + sum_of(weighted),
                    before.magnitudes * shrink + sum_of(magnitudes)});
    }
  }

  float length_of(const Tensor& x, const char* row) const {
    load_row(x, row, problem_.head_dim(), staged_);
    return std::sqrt(dot(staged_, staged_, problem_.head_dim()));
  }

  const Problem& problem_;
  BackwardSchedule& schedule_;
  const BackwardTask& task_;
  const Sequence& sequence_;
  const Index most_rows_;
  const bool shares_keys_, careful_;
  Scratch scratch_;
  BackwardRow* const rows_;
  const SumRows dq_, dq_part_, dkv_, dkv_part_;  // a part's rows are zero between uses
  float *const weights_, *const dscores_, *const staged_;
  BackwardProducts& products_;
  Index head_k_ = 0, count_ = 0;
  Range queries_{};  // the chunk, which has count_ rows
  Slot slots_[kBackwardKeys];
  std::optional<ChosenSums> chosen_;  // for gathered tiles
  FiniteCheck finite_;
};

bool run_round(const Problem& problem, Round round, int threads, MakeProducts make, bool careful) {
  BackwardSchedule schedule(problem, round, threads, key_floats(problem), query_floats(problem));
  schedule.allocate();
  std::atomic<bool> finite = true;
  parallel_for(schedule.tasks.size(), schedule.threads, [&](Index i) {
    // Even a task that throws must let the others go on.
    struct Finish {
      BackwardSchedule& schedule;
      const BackwardTask& task;
      ~Finish() { schedule.report(task, BackwardSchedule::kFinished); }
    } const finish{schedule, schedule.tasks[i]};
    if (!BackwardPass(problem, schedule, finish.task, make, careful).run()) finite = false;
  });
  parallel_for(schedule.shared_keys.size(), schedule.threads, [&](Index i) {
    const SharedKeys& shared = schedule.shared_keys[i];
    write_keys(problem, problem.sequences[shared.sequence], shared.head_k, shared.keys,
               schedule.key_sums(shared.key_sums));
  });
  return finite;
}

}  // namespace

void run_backward(const Problem& problem, int threads, MakeProducts make) {
  const auto run = [&](bool careful) {
    if (const Tensor& x = problem.dbias) fill_with_zeros(x.data, x.span(element_bytes(x.dtype)), threads);
    bool finite = true;
    for_each_round(problem, [&](Round round) { finite &= run_round(problem, round, threads, make, careful); });
    return finite;
  };
  if (!run(false)) run(true);
}

}  // namespace fac::FAC_ISA
