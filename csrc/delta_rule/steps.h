// The gated delta rule token by token, for decoding. Its cost is reading the state and writing the next one.
#pragma once

#include "delta_rule/task.h"

namespace fac::FAC_ISA {

// sums = weights @ rows, where element(row, column) gives a vector. It takes Step rows at a time.
template <int Step, class Element>
FAC_INLINE void sum_weighted_rows(Index rows, Index width, const float* weights, float* sums, Element element) {
  std::fill_n(sums, width, 0.0f);
  for (Index first = 0; first < rows; first += Step) {
    with_constant<Step>(rows - first, [&](auto count) FAC_LAMBDA {
      for (Index column = 0; column < width; column += kLanes) {
        Floats sum = load(sums + column);
        FAC_UNROLL
        for (int i = 0; i < decltype(count)::value; ++i) sum += weights[first + i] * element(first + i, column);
        store(sums + column, sum);
      }
    });
  }
}

// While it writes one head's state, it fetches that of the next, if this thread goes on to it.
inline void delta_rule_by_steps(const DeltaTask& task, bool next_head_follows) {
  constexpr double kMostCachedBytes = 4 << 20;  // of all final states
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
    return Rows{reinterpret_cast<float*>(task.state_at(x, 0)), x.stride[2] / 4};
  };
  const bool writes_directly = is_direct(problem.final_state);
  const Rows next = writes_directly ? rows_of(problem.final_state) : Rows{scratch.take<float>(head_dim * width), width};
  const bool bypasses_caches = writes_directly && reinterpret_cast<uintptr_t>(next.data) % sizeof(Floats) == 0 &&
                               double(problem.sequences()) * problem.final_state.stride[0] > kMostCachedBytes;
  Rows state = next;
  Rows upcoming{update, 0};  // in L1 already
  if (task.seqlen && is_direct(problem.initial_state)) {
    state = rows_of(problem.initial_state);
    if (next_head_follows) upcoming = {state.data + problem.initial_state.stride[1] / 4, state.stride};
  } else {
    task.load_state(problem.initial_state, next, head_dim);
  }

  for (Index token = 0; token < task.seqlen; ++token, state = next) {
    load_row(problem.q, task.key_at(problem.q, token), head_dim, query);
    load_row(problem.k, task.key_at(problem.k, token), head_dim, key);
    load_row(problem.v, task.value_at(problem.v, token), task.columns, update);
    for (float* x : {query, key}) task.normalize(x);
    const float decay = task.decay(token), beta = task.beta(token);

    sum_weighted_rows<4>(head_dim, width, key, sums, [=](Index c, Index j) FAC_LAMBDA { return load(state[c] + j); });
    for (Index j = 0; j < width; j += kLanes) store(update + j, beta * (load(update + j) - decay * load(sums + j)));

    const auto write_state = [&](auto write) FAC_LAMBDA {
      sum_weighted_rows<1>(head_dim, width, query, sums, [=](Index c, Index j) FAC_LAMBDA {
        __builtin_prefetch(upcoming[c] + j, 0, 2);
        const Floats updated = decay * load(state[c] + j) + key[c] * load(update + j);
        write(next[c] + j, updated);
        return updated;
      });
    };
    if (bypasses_caches && token + 1 == task.seqlen) {
      write_state([](float* address, Floats value) FAC_LAMBDA { store_past_caches(address, value); });
      fence_stores();
    } else {
      write_state([](float* address, Floats value) FAC_LAMBDA { store(address, value); });
    }
    store_row(problem.out, task.value_at(problem.out, token), task.columns, sums, problem.scale);
  }
  if (!writes_directly) task.store_state(problem.final_state, next);
}

}  // namespace fac::FAC_ISA
