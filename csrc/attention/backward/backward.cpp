// The backward pass, in fp32. It recomputes each tile's weights from the LSE, so nothing quadratic is stored.
#include <cmath>

#include "attention/prefetch.h"
#include "attention/schedule.h"
#include "attention/scores.h"
#include "attention/tiles.h"
#include "matmul/gemm.h"
#include "runtime/entries.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

struct BackwardRow : Row {
  float *q, *dout, *dq;
  float lse, delta;  // delta = out . dout
};

class BackwardPass {
 public:
  BackwardPass(const Problem& problem, const BackwardTask& task)
      : problem_(problem),
        task_(task),
        sequence_(problem.sequences[task.sequence]),
        rules_(problem, task.sequence, task.head_k),
        k_floats_(round_up(problem.head_dim(), kLanes)),
        v_floats_(round_up(problem.head_dim_v(), kLanes)),
        state_floats_(odd_lines(2 * k_floats_ + v_floats_)),
        sum_floats_(odd_lines(k_floats_ + v_floats_)) {
    const Index rows = task.chunk_queries * problem.group();
    rows_ = scratch_.take<BackwardRow>(rows);
    state_ = scratch_.take<float>(rows * state_floats_);
    k_by_channel_ = {scratch_.take<float>(Panels<float>::words(k_floats_, kKeys)), k_floats_};
    v_by_channel_ = {scratch_.take<float>(Panels<float>::words(v_floats_, kKeys)), v_floats_};
    k_by_key_ = {scratch_.take<float>(Panels<float>::words(kKeys, k_floats_)), kKeys};
    sums_ = scratch_.take<float>(kKeys * sum_floats_);
    weights_ = scratch_.take<float>(kRows * kStride);
    dscores_ = scratch_.take<float>(kRows * kStride);
    staged_ = scratch_.take<float>(kLanes * std::max(k_floats_, v_floats_));
  }

  void run(Index round) {
    const Index step = task_.chunk_queries, key_part = (task_.part + round) % task_.parts;
    for (Index first = task_.part * step; first < sequence_.seqlen_q; first += task_.parts * step) {
      const Range queries{first, std::min(first + step, sequence_.seqlen_q)};
      Index loaded = 0;
      TileWalk walk(problem_, task_.sequence, task_.head_k, queries, {0, sequence_.seqlen_k}, kKeys);
      while (const Tile* tile = walk.next()) {
        if (tile->id % task_.parts != key_part) continue;
        if (!loaded) loaded = load_rows(queries);
        run_tile(*tile);
      }
      for (const BackwardRow* row = rows_; row < rows_ + loaded; ++row) {
        add_to(problem_.dq, {sequence_.q_row, sequence_.q_start + row->query}, row->head, row->dq);
      }
    }
  }

 private:
  static constexpr Index kKeys = 128, kRows = 72, kStride = kKeys + 16;

  // Rows an odd number of cache lines apart spread over all cache sets.
  static Index odd_lines(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

  static void add_to(const Tensor& gradient, Slot slot, Index head, const float* values) {
    float* row = reinterpret_cast<float*>(gradient.at(slot.row, slot.token, head));
    Index c = 0;
    for (; c + kLanes <= gradient.shape[3]; c += kLanes) store(row + c, load(row + c) + load(values + c));
    for (; c < gradient.shape[3]; ++c) row[c] += values[c];
  }

  Index load_rows(Range queries) {
    const Problem& p = problem_;
    const Index group = p.group();
    BackwardRow* row = rows_;
    float* q = state_;
    for (Index query = queries.first; query < queries.end; ++query) {
      const Index b = sequence_.q_row, token = sequence_.q_start + query;
      for (Index head = task_.head_k * group; head < (task_.head_k + 1) * group; ++head, q += state_floats_) {
        if (const Index ahead = ceil_div(kRowsAhead, group); query + ahead < queries.end) {
          for (const Tensor* x : {&p.q, &p.dout, &p.out, &p.dq}) prefetch_row(*x, {b, token + ahead}, head);
        }
        float *dq = q + k_floats_, *dout = dq + k_floats_;
        load_row(p.q, p.q.at(b, token, head), p.head_dim(), q);
        load_row(p.dout, p.dout.at(b, token, head), p.head_dim_v(), dout);
        load_row(p.out, p.out.at(b, token, head), p.head_dim_v(), staged_);
        std::fill_n(dq, k_floats_, 0.0f);
        Floats delta{};
        for (Index c = 0; c < v_floats_; c += kLanes) delta += load(staged_ + c) * load(dout + c);
        const float lse = read<float>(p.lse.at(0, b, head, token));
        *row = {{}, q, dout, dq, std::isinf(lse) ? kInfinity : lse, sum_of(delta)};
        rules_.describe(*row++, query, head);
      }
    }
    return row - rows_;
  }

  void pack(const Tensor& x, Index count, const Panels<float>& by_channel, const Panels<float>* by_key) {
    const Index floats = by_channel.depth;
    for (Index first = 0; first < count; first += kLanes) {
      if (first + kLanes > count) std::fill_n(staged_, kLanes * floats, 0.0f);
      for (Index n = first; n < std::min(first + kLanes, count); ++n) {
        float* row = staged_ + (n - first) * floats;
        if (n + kRowsAhead < count) prefetch_row(x, slots_[n + kRowsAhead], task_.head_k);
        load_row(x, x.at(slots_[n].row, slots_[n].token, task_.head_k), x.shape[3], row);
        if (by_key) by_key->set_row(n, row, floats);
      }
      by_channel.set_columns(first, staged_, floats);
    }
  }

  void run_tile(const Tile& tile) {
    const Index count = tile.keys.size();
    problem_.locate(sequence_, tile.keys, slots_);
    pack(problem_.k, count, k_by_channel_, &k_by_key_);
    pack(problem_.v, count, v_by_channel_, nullptr);
    std::fill_n(sums_, count * sum_floats_, 0.0f);
    for (Index first = 0, listed = tile.rows.size(), rows; first < listed; first += rows) {
      rows = next_rows<kRows>(listed - first);
      BackwardRow* block[kRows];
      for (Index i = 0; i < rows; ++i) block[i] = rows_ + tile.rows[first + i];
      run_block(block, rows, tile.keys);
    }
    for (Index n = 0; n < count; ++n) {
      add_to(problem_.dk, slots_[n], task_.head_k, sums_ + n * sum_floats_);
      add_to(problem_.dv, slots_[n], task_.head_k, sums_ + n * sum_floats_ + k_floats_);
    }
  }

  void run_block(BackwardRow* const* rows, Index count, Range keys) {
    const Range columns = columns_seen(rows, count, keys), vectors = widened(columns, kLanes);
    float *q[kRows], *dout[kRows], *dq[kRows];
    for (Index i = 0; i < count; ++i) q[i] = rows[i]->q, dout[i] = rows[i]->dout, dq[i] = rows[i]->dq;

    dot_rows(q, count, k_by_channel_, problem_.head_dim(), vectors, weights_);
    dot_rows(dout, count, v_by_channel_, problem_.head_dim_v(), vectors, dscores_);
    for (Index i = 0; i < count; ++i) {
      if (rules_.plain && !rules_.dropout) {
        differentiate<true>(*rows[i], keys, vectors, weights_ + i * kStride, dscores_ + i * kStride);
      } else {
        differentiate<false>(*rows[i], keys, vectors, weights_ + i * kStride, dscores_ + i * kStride);
      }
    }
    add_to_keys(weights_, dout, count, columns, v_floats_, sums_ + k_floats_);
    add_to_keys(dscores_, q, count, columns, k_floats_, sums_);
    multiply(
        count, 0, k_floats_, columns.size(),
        [lines = dscores_ + columns.first](Index i, Index n) FAC_LAMBDA { return lines[i * kStride + n]; },
        k_by_key_.from(columns.first), [&dq](Index i, Index c) FAC_LAMBDA { return load(dq[i] + c); },
        [&dq](Index i, Index c, Floats sum) FAC_LAMBDA { store(dq[i] + c, sum); });
  }

  // lines[i][n] = rows[i] . token n
  static void dot_rows(float* const* rows, Index count, const Panels<float>& tokens, Index depth, Range columns,
                       float* lines) {
    multiply(
        count, columns.first, columns.end, depth, [rows](Index i, Index c) FAC_LAMBDA { return rows[i][c]; },
        tokens.from(0), kFromZero,
        [lines](Index i, Index n, Floats sum) FAC_LAMBDA { store(lines + i * kStride + n, sum); });
  }

  // sums[n] += lines[i][n] * rows[i], over i
  void add_to_keys(const float* lines, float* const* rows, Index count, Range columns, Index floats,
                   float* sums) const {
    const Index stride = sum_floats_;
    sums += columns.first * stride;
    multiply(
        columns.size(), 0, floats, count,
        [lines = lines + columns.first](Index n, Index i) FAC_LAMBDA { return lines[i * kStride + n]; },
        [rows](Index) FAC_LAMBDA { return [rows](Index i, Index c) FAC_LAMBDA { return load(rows[i] + c); }; },
        [sums, stride](Index n, Index c) FAC_LAMBDA { return load(sums + n * stride + c); },
        [sums, stride](Index n, Index c, Floats sum) FAC_LAMBDA { store(sums + n * stride + c, sum); });
  }

  // Turns q . k into the weights after dropout, and dout . v into the gradients of q . k.
  template <bool Plain>
  FAC_INLINE void differentiate(const BackwardRow& row, Range keys, Range columns, float* weights,
                                float* dscores) const {
    const Floats lse = splat(row.lse), delta = splat(row.delta), scale = splat(rules_.scale);
    for (Index j = columns.first; j < columns.end; j += kLanes) {
      Floats derivative = scale, keep = splat(1.0f);
      const Floats score =
          Plain ? load(weights + j) * scale : rules_.score(row, keys.first + j, load(weights + j), derivative);
      // Rounding can lift a very large score above its LSE.
      const Floats weight = exp2(minimum(Floats{}, (score - lse) * kLog2E));
      if (!Plain && rules_.dropout) {
        keep = rules_.dropout.kept(row.dropout_hash, keys.first + j) ? splat(rules_.dropout.survivor_scale) : 0;
      }
      store(weights + j, weight * keep);
      store(dscores + j, weight * derivative * (load(dscores + j) * keep - delta));
    }
    mask(weights, columns, columns_seen(row, keys), 0);
    mask(dscores, columns, columns_seen(row, keys), 0);
  }

  const Problem& problem_;
  const BackwardTask& task_;
  const Sequence& sequence_;
  const ScoreRules rules_;
  const Index k_floats_, v_floats_, state_floats_, sum_floats_;
  Scratch scratch_;
  BackwardRow* rows_;
  Panels<float> k_by_channel_, v_by_channel_, k_by_key_;
  float *state_, *weights_, *dscores_, *staged_;
  float* sums_;  // for each key of the tile, dk and then dv
  Slot slots_[kKeys];
};

void backward(const Problem& problem, int threads) {
  if constexpr (!kBrings<float>) return FAC_BASE::backward(problem, threads);
  const BackwardSchedule schedule = schedule_backward(problem, threads);
  for (Index round = 0; round < schedule.rounds; ++round) {
    parallel_for(schedule.tasks.size(), schedule.threads, [&](Index i) {
      if (round < schedule.tasks[i].parts) BackwardPass(problem, schedule.tasks[i]).run(round);
    });
  }
}

}  // namespace fac::FAC_ISA
