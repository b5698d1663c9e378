// What the chunked form knows of a chunk before it meets the state. _backends/vanilla/delta_rule.py explains that form,
// with the same names.
//
// The products with the state are all the work that a token needs, and the rest grows with the chunk, so a chunk is
// short. The last one is filled with zeros, which leave the state as it is.
#pragma once

#include "delta_rule/schedule.h"
#include "delta_rule/task.h"

namespace fac::FAC_ISA {

// The convolution in front of these layers leaves each channel's tokens side by side.
inline void load_transposed(Tensor x, const char* first, Index channels, Rows out) {
  const Index channel_stride = std::exchange(x.stride[3], x.stride[1]);
  for (Index c = 0; c < channels; c += kLanes) {
    float tokens[kLanes][kChunk] = {};
    for (Index i = 0; i < kLanes && c + i < channels; ++i) {
      load_row(x, first + (c + i) * channel_stride, kChunk, tokens[i]);
    }
    transpose_into(out.from(0, c), {tokens[0], kChunk}, kLanes, kChunk);
  }
}

// Fills kChunk rows from `count` tokens.
inline void load_tokens(const Tensor& x, const char* first, Index count, Index channels, Rows out) {
  if (count == kChunk && x.stride[1] < x.stride[3]) return load_transposed(x, first, channels, out);
  for (Index i = 0; i < count; ++i) load_row(x, first + i * x.stride[1], channels, out[i]);
  for (Index i = count; i < kChunk; ++i) std::fill_n(out[i], round_up(channels, kLanes), 0.0f);
}

// Prefetches the chunk that begins at token `first`, if there is one. One head's rows lie too far apart for the
// processor to fetch ahead. All of this must be inlined, or GCC finds that it has no effect and drops it.
struct ChunkFetcher {
  const DeltaTask& task;
  Index first;

  FAC_INLINE void keys(const Tensor& x) const { rows<&DeltaTask::key_at>(x, task.head_dim); }
  FAC_INLINE void values(const Tensor& x) const { rows<&DeltaTask::value_at>(x, task.columns); }
  FAC_INLINE void gates(const Tensor& x) const { rows<&DeltaTask::gate_at>(x, 1); }

  // What DeltaChunk reads.
  FAC_INLINE void inputs() const {
    const DeltaProblem& problem = task.problem;
    keys(problem.k), keys(problem.q), gates(problem.g), gates(problem.beta);
  }

  template <auto Locate>
  FAC_INLINE void rows(const Tensor& x, Index channels) const {
    if (first < 0 || x.stride[3] > 4) return;
    for (Index token = first, end = std::min<Index>(first + kChunk, task.seqlen); token < end; ++token) {
      const char* const row = (task.*Locate)(x, token);
      for (Index byte = 0; byte <= (channels - 1) * x.stride[3]; byte += 64) __builtin_prefetch(row + byte, 0, 2);
    }
  }
};

struct DeltaChunk {
  Index first, count;
  Rows keys_queries;     // (2 * kChunk, depth), normalised. The scale is applied to the output instead
  Rows transposed_keys;  // (depth, kChunk)
  float inverse_norms[2 * kChunk];
  float beta[kChunk];
  float from_start[kChunk];                     // the decay of the incoming state, up to token i
  alignas(64) float decay[kChunk][kChunk];      // from token j to token i; 0 for j > i
  alignas(64) float pairs[2 * kChunk][kChunk];  // each key and query times key j, decayed

  void allocate(Scratch& scratch, Index depth) {
    keys_queries = Rows::take(scratch, 2 * kChunk, depth);
    transposed_keys = Rows::take(scratch, depth, kChunk);
  }

  float overlap(int i, int j) const { return pairs[i][j]; }  // for j < i
  float score(int i, int j) const { return pairs[kChunk + i][j]; }
  float to_end(int j) const { return decay[kChunk - 1][j]; }
  float whole_decay() const { return from_start[kChunk - 1]; }

  void read(const DeltaTask& task, Index first_token) {
    const DeltaProblem& problem = task.problem;
    first = first_token;
    count = std::min<Index>(kChunk, task.seqlen - first);
    load_tokens(problem.k, task.key_at(problem.k, first), count, task.head_dim, keys_queries);
    load_tokens(problem.q, task.key_at(problem.q, first), count, task.head_dim, keys_queries.from(kChunk));
    for (int i = 0; i < 2 * kChunk; ++i) inverse_norms[i] = task.normalize(keys_queries[i]);
    transpose_into(transposed_keys, keys_queries, kChunk, task.depth);
    product({pairs[0], kChunk}, keys_queries, transposed_keys, {2 * kChunk, task.head_dim, kChunk});

    // Decays are products of factors of at most one, so they cannot overflow or cancel.
    for (int i = 0; i < kChunk; ++i) {
      const float factor = i < count ? task.decay(first + i) : 1;
      beta[i] = i < count ? task.beta(first + i) : 0;
      from_start[i] = i ? from_start[i - 1] * factor : factor;
      for (int j = 0; j < kChunk; j += kLanes) {
        const Floats before = i ? load(decay[i - 1] + j) : Floats{};
        const Floats so_far = lane_numbers() + j == i ? splat(1.0f) : before * factor;
        store(decay[i] + j, so_far);
        for (float* row : {pairs[i], pairs[kChunk + i]}) store(row + j, load(row + j) * so_far);
      }
    }
  }
};

}  // namespace fac::FAC_ISA
