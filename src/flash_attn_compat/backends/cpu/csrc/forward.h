// The forward pass: for each task, for each tile of keys, for each block of rows: multiply, softmax, multiply.
#pragma once

#include <cmath>
#include <memory>

#include "direct.h"
#include "packed.h"
#include "schedule.h"
#include "tiles.h"

namespace fac::FAC_ISA {

// A split task leaves each row as its weighted values, in whole vectors, followed by its maximum and total weight.
inline Index partial_floats(const Problem& problem) { return round_up(problem.head_dim_v(), kLanes) + 2; }

// Adds the sink, normalises, and writes the output and the LSE.
inline void write_row(const Problem& problem, const ScoreRules& rules, Index sequence_index, Index query, Index head,
                      const float* values, float max, float total) {
  const Sequence& sequence = problem.sequences[sequence_index];
  const Index token = sequence.q_start + query;
  float factor = total == 0 ? 0 : rules.dropout.survivor_scale / total;
  if (problem.lse || problem.s_aux) {
    double lse = total == 0 ? -kInfinity : max * double(rules.plain ? rules.scale : 1) + std::log(total);
    const double sink = problem.s_aux ? load_scalar(problem.s_aux, problem.s_aux.at(0, 0, 0, head)) : -kInfinity;
    if (sink != -kInfinity) {
      const double with_sink = std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
      factor *= std::exp(lse - with_sink);
      lse = with_sink;
    }
    if (problem.lse) store(problem.lse.at(0, sequence.q_row, head, token), float(lse));
  }
  if (const Tensor& descale = problem.v_descale)
    factor *= load_scalar(descale, descale.at(0, 0, sequence_index, head / problem.group()));
  store_row(problem.out, problem.out.at(sequence.q_row, token, head), problem.head_dim_v(), values, factor);
}

// During a tile, fetch the next one. During the last, fetch the output and the start of the task that follows.
inline void look_ahead(const Problem& problem, const Task& task, const Task* next, const Tile& tile, Index tile_keys,
                       RowPrefetcher& prefetcher) {
  const auto add_tile = [&](const Task& of, Index first) {
    if (!problem.sparse())
      prefetcher.add_keys(problem, problem.sequences[of.sequence], of.heads_k.first,
                          of.keys.within({first, first + tile_keys}));
  };
  prefetcher.clear();
  if (tile.keys.end < task.keys.end) {
    add_tile(task, tile.keys.end);
  } else {
    if (next && !next->direct) {
      prefetcher.add_queries(problem, problem.q, problem.sequences[next->sequence], next->heads_k.first, next->queries);
      add_tile(*next, next->keys.first);
    }
    prefetcher.add_queries(problem, problem.out, problem.sequences[task.sequence], task.heads_k.first, task.queries);
  }
  prefetcher.spread_over(tile.rows.size());
}

// `next` is the task that this thread will probably run after this one, if any.
template <class Products>
void run_task(const Problem& problem, const Task& task, const Task* next, float* partials) {
  Scratch scratch;
  Products products(problem, task, scratch);
  const ScoreRules rules(problem, task.sequence, task.heads_k.first);
  const Index group = problem.group(), head_rows = task.queries.size() * group, heads = task.heads_k.size();
  const Index out_floats = products.out_floats();
  const Index state_words = round_up(products.query_words() + out_floats + kLanes, 16);

  const Sequence& sequence = problem.sequences[task.sequence];
  const Index ahead = ceil_div(kRowsAhead, group);
  ForwardRow* rows = scratch.take<ForwardRow>(heads * head_rows);
  float* state = scratch.take<float>(heads * head_rows * state_words);
  for (Index head_k = task.heads_k.first, r = 0; head_k < task.heads_k.end; ++head_k) {
    for (Index query = task.queries.first; query < task.queries.end; ++query) {
      for (Index head = head_k * group; head < (head_k + 1) * group; ++head, ++r, state += state_words) {
        if (query + ahead < task.queries.end)
          prefetch_row(problem.q, {sequence.q_row, sequence.q_start + query + ahead}, head);
        float* out = state + products.query_words();
        rows[r] = {rules.row(query, head), state, out, out + out_floats, std::numeric_limits<float>::lowest()};
        std::fill_n(out, out_floats + kLanes, 0.0f);
        products.load_query(rows[r]);
      }
    }
  }

  Block block;
  RowPrefetcher prefetcher;
  block.lines = scratch.take<float>(kBlockRows * kLineStride);
  TileWalk walk(problem, task.sequence, task.heads_k.first, task.queries, task.keys, Products::kTileKeys);
  while (const Tile* tile = walk.next()) {
    block.keys = tile->keys;
    products.start_tile(tile->keys);
    if (!task.direct) look_ahead(problem, task, next, *tile, Products::kTileKeys, prefetcher);
    for (Index first = 0, listed = tile->rows.size(), count; first < listed; first += count) {
      count = next_rows<kBlockRows>(listed - first);
      block.count = 0;
      for (Index h = 0; h < heads; ++h) {
        for (Index i = first; i < first + count; ++i) block.rows[block.count++] = rows + h * head_rows + tile->rows[i];
      }
      block.columns = columns_seen(block.rows, count, block.keys);
      products.multiply_keys(block);
      softmax<typename Products::Weight>(rules, block, prefetcher);
      products.multiply_values(block);
    }
  }

  for (Index r = 0; r < heads * head_rows; ++r) {
    const ForwardRow& row = rows[r];
    if (r + kRowsAhead < heads * head_rows) {
      prefetch_row(problem.out, {sequence.q_row, sequence.q_start + rows[r + kRowsAhead].query},
                   rows[r + kRowsAhead].head);
    }
    products.finish_row(row);
    const float total = sum_of(load(row.total));
    if (task.partial < 0) {
      write_row(problem, rules, task.sequence, row.query, row.head, row.out, row.max, total);
    } else {
      const Index floats = partial_floats(problem);
      float* partial = std::copy_n(row.out, floats - 2, partials + (task.partial + r) * floats);
      partial[0] = row.max;
      partial[1] = total;
    }
  }
}

inline void merge_parts(const Problem& problem, const Split& split, float* partials) {
  const Task& task = split.task;
  const Index group = problem.group(), floats = partial_floats(problem), out_floats = floats - 2;
  const Index part_stride = task.heads_k.size() * task.queries.size() * group * floats;
  float* row = partials + task.partial * floats;
  for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
    const ScoreRules rules(problem, task.sequence, head_k);
    for (Index r = 0; r < task.queries.size() * group; ++r, row += floats) {
      float max = row[out_floats], total = 0;
      for (Index part = 1; part < split.parts; ++part) max = std::max(max, row[part * part_stride + out_floats]);
      for (Index part = 0; part < split.parts; ++part) {
        const float* partial = row + part * part_stride;
        const float weight = std::exp2((partial[out_floats] - max) * rules.to_log2);
        total += weight * partial[out_floats + 1];
        for (Index c = 0; c < out_floats; c += kLanes) {
          store(row + c, load(partial + c) * weight + (part ? load(row + c) : Floats{}));
        }
      }
      write_row(problem, rules, task.sequence, task.queries.first + r / group, head_k * group + r % group, row, max,
                total);
    }
  }
}

inline void forward(const Problem& problem, int threads) {
  auto run_packed = run_task<PackedProducts<float>>, run_direct = run_task<DirectProducts<float>>;
#if FAC_BITS > 128
  if (DirectProducts<int32_t>::can_run(problem)) run_direct = run_task<DirectProducts<int32_t>>;
#endif
#ifdef FAC_BF16_DOT
  if (problem.k.dtype == Dtype::bfloat16 && problem.v.dtype == Dtype::bfloat16)
    run_packed = run_task<PackedProducts<uint32_t>>;
  if (DirectProducts<uint32_t>::can_run(problem)) run_direct = run_task<DirectProducts<uint32_t>>;
#endif
  const Index direct_rows = DirectProducts<float>::can_run(problem) ? kDirectRows : 0;
  const ForwardSchedule schedule = schedule_forward(problem, direct_rows, threads);
  const std::unique_ptr<float[]> partials(new float[schedule.partial_rows * partial_floats(problem)]);
  parallel_for(schedule.tasks.size(), schedule.threads, [&](Index i) {
    const Task& task = schedule.tasks[i];
    const Task* next = i + schedule.threads < Index(schedule.tasks.size()) ? &task + schedule.threads : nullptr;
    (task.direct ? run_direct : run_packed)(problem, task, next, partials.get());
  });
  if (schedule.splits.empty()) return;
  parallel_for(schedule.splits.size(), schedule.threads,
               [&](Index i) { merge_parts(problem, schedule.splits[i], partials.get()); });
}

}  // namespace fac::FAC_ISA
