// The gated delta rule token by token, for decoding. Its cost is reading the state and writing the next one.
#pragma once

#include "delta_rule_task.h"
#include "threads.h"

namespace fac::FAC_ISA {

// Rows of a state, `stride` floats apart.
struct StateRows {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
};

// sums += weights @ rows, where element(row, column) gives a vector. It goes through memory in order.
template <class Element>
FAC_INLINE void add_weighted_rows(Index rows, Index width, const float* weights, float* sums, Element element) {
  constexpr int kRows = 4;
  for (Index first = 0; first < rows; first += kRows) {
    with_constant<kRows>(rows - first, [&](auto count) FAC_LAMBDA {
      for (Index column = 0; column < width; column += kLanes) {
        Floats sum = load(sums + column);
        FAC_UNROLL
        for (int i = 0; i < decltype(count)::value; ++i) sum += weights[first + i] * element(first + i, column);
        store(sums + column, sum);
      }
    });
  }
}

inline void delta_rule_by_steps(const DeltaTask& task) {
  const DeltaProblem& problem = task.problem;
  const Index head_dim = task.head_dim, width = task.width;
  Scratch scratch;
  float* const query = scratch.take<float>(task.depth);
  float* const key = scratch.take<float>(task.depth);
  float* const update = scratch.take<float>(width);
  float* const sums = scratch.take<float>(width);

  // The caller's tensors serve directly where they hold whole vectors of fp32.
  const auto is_direct = [&](const Tensor& x) {
    return x && x.dtype == Dtype::float32 && x.stride[3] == 4 && task.columns == width;
  };
  const auto rows_of = [&](const Tensor& x) {
    return StateRows{reinterpret_cast<float*>(task.state_at(x, 0)), x.stride[2] / 4};
  };
  const bool writes_directly = is_direct(problem.final_state);
  const StateRows next =
      writes_directly ? rows_of(problem.final_state) : StateRows{scratch.take<float>(head_dim * width), width};
  StateRows state = next;
  if (task.seqlen && is_direct(problem.initial_state)) {
    state = rows_of(problem.initial_state);
  } else {
    for (Index c = 0; c < head_dim; ++c) task.load_state_row(c, next[c]);
  }

  for (Index token = 0; token < task.seqlen; ++token, state = next) {
    load_row(problem.q, task.key_at(problem.q, token), head_dim, query);
    load_row(problem.k, task.key_at(problem.k, token), head_dim, key);
    load_row(problem.v, task.value_at(problem.v, token), task.columns, update);
    task.normalize(query, key);
    const float decay = task.decay(token), beta = task.beta(token);

    std::fill_n(sums, width, 0.0f);
    add_weighted_rows(head_dim, width, key, sums, [=](Index c, Index column) FAC_LAMBDA {
      __builtin_prefetch(next[c] + column, 1, 2);  // so that both streams are in flight at once
      return load(state[c] + column);
    });
    for (Index j = 0; j < width; j += kLanes) store(update + j, beta * (load(update + j) - decay * load(sums + j)));

    std::fill_n(sums, width, 0.0f);
    add_weighted_rows(head_dim, width, query, sums, [=](Index c, Index column) FAC_LAMBDA {
      const Floats updated = decay * load(state[c] + column) + key[c] * load(update + column);
      store(next[c] + column, updated);
      return updated;
    });
    store_row(problem.out, task.value_at(problem.out, token), task.columns, sums, 1);
  }
  if (problem.final_state && !writes_directly) {
    for (Index c = 0; c < head_dim; ++c) task.store_state_row(c, next[c]);
  }
}

}  // namespace fac::FAC_ISA
