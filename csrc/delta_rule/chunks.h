// The chunked form of the gated delta rule, for prefill. linear/backends/vanilla.py explains it, with the same names.
//
// Three products with the state are all the work that a token needs, and the rest grows with the chunk. So a chunk is
// short, and it takes one panel of the state through all three while that is in L1.
#pragma once

#include "delta_rule/task.h"
#include "matmul/gemm.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

class DeltaChunks {
 public:
  static constexpr int kChunk = 16;

  explicit DeltaChunks(const DeltaTask& task) : task_(task) {}

  void run() {
    for (Index c = 0; c < task_.head_dim; ++c) {
      task_.load_state_row(c, values_);
      state_.set_row(c, values_, task_.width);
    }
    for (Index first = 0; first < task_.seqlen; first += kChunk) {
      const Index count = std::min<Index>(kChunk, task_.seqlen - first);
      load_chunk(first, count);
      weigh_pairs(first, count);
      for (Index column = 0; column < task_.width; column += kPanel) {
        prefetch(first + kChunk, column);
        advance(column, std::min<Index>(column + kPanel, task_.width));
      }
      for (Index i = 0; i < count; ++i) {
        store_row(problem_.out, task_.value_at(problem_.out, first + i), task_.columns, values_ + i * value_stride_, 1);
      }
    }
    for (Index c = 0; problem_.final_state && c < task_.head_dim; ++c) {
      for (Index j = 0; j < task_.width; j += kLanes) store(values_ + j, load(state_.at(c, j)));
      task_.store_state_row(c, values_);
    }
  }

 private:
  // A short chunk is filled with zeros, which leave the state as it is.
  void load_chunk(Index first, Index count) {
    float* const queries = keys_ + kChunk * key_stride_;
    load_tokens(problem_.k, task_.key_at(problem_.k, first), count, task_.head_dim, keys_, key_stride_);
    load_tokens(problem_.q, task_.key_at(problem_.q, first), count, task_.head_dim, queries, key_stride_);
    load_tokens(problem_.v, task_.value_at(problem_.v, first), count, task_.columns, values_, value_stride_);
    for (Index i = 0; i < count; ++i) task_.normalize(queries + i * key_stride_, keys_ + i * key_stride_);
  }

  static void load_tokens(const Tensor& x, const char* first, Index count, Index channels, float* out, Index stride) {
    if (count == kChunk && x.stride[1] < x.stride[3]) return load_transposed(x, first, channels, out, stride);
    for (Index i = 0; i < count; ++i) load_row(x, first + i * x.stride[1], channels, out + i * stride);
    std::fill(out + count * stride, out + kChunk * stride, 0.0f);
  }

  // The convolution in front of these layers leaves each channel's tokens side by side.
  static void load_transposed(Tensor x, const char* first, Index channels, float* out, Index stride) {
    const Index channel_stride = std::exchange(x.stride[3], x.stride[1]);
    for (Index c = 0; c < channels; c += kLanes) {
      float tokens[kLanes][kChunk] = {};
      for (Index i = 0; i < kLanes && c + i < channels; ++i)
        load_row(x, first + (c + i) * channel_stride, kChunk, tokens[i]);
      for (int t = 0; t < kChunk; t += kLanes) {
        Floats square[kLanes];
        FAC_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(tokens[i] + t);
        transpose(square);
        FAC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(out + (t + i) * stride + c, square[i]);
      }
    }
  }

  // One head's rows lie too far apart for the processor to fetch ahead. Each panel asks for its share of the next
  // chunk.
  void prefetch(Index first, Index column) const {
    const Index begin = first + kChunk * column / task_.width;
    const Index end = std::min(first + std::min<Index>(kChunk, kChunk * (column + kPanel) / task_.width), task_.seqlen);
    const auto fetch = [](const Tensor& x, const char* row, Index channels) {
      for (Index byte = 0; x.stride[3] <= 4 && byte < channels * x.stride[3]; byte += 64)
        __builtin_prefetch(row + byte, 0, 2);
    };
    for (Index token = begin; token < end; ++token) {
      for (const Tensor* x : {&problem_.q, &problem_.k}) fetch(*x, task_.key_at(*x, token), task_.head_dim);
      for (const Tensor* x : {&problem_.v, &problem_.out}) fetch(*x, task_.value_at(*x, token), task_.columns);
      for (const Tensor* x : {&problem_.g, &problem_.beta})
        __builtin_prefetch(x->at(0, task_.row, task_.start + token, task_.head));
    }
  }

  // Every key and query, times `right`, into `out`.
  template <class Right, class Out>
  FAC_INLINE void multiply_tokens(Index column, Index end, Right right, Out out) const {
    const auto left = [keys = keys_, stride = key_stride_](Index i, Index c)
                          FAC_LAMBDA { return keys[i * stride + c]; };
    multiply(2 * kChunk, column, end, task_.head_dim, left, right, kFromZero,
             [out](Index i, Index j, Floats sum) FAC_LAMBDA { store(out(i, j), sum); });
  }

  // Decays are products of factors of at most one, so they cannot overflow or cancel.
  void weigh_pairs(Index first, Index count) {
    for (Index j = 0; j < kChunk; j += kLanes) transposed_keys_.set_columns(j, keys_ + j * key_stride_, key_stride_);
    multiply_tokens(0, kChunk, transposed_keys_.from(0), [this](Index i, Index j) FAC_LAMBDA { return pairs_[i] + j; });
    std::fill_n(to_end_, kChunk, 0.0f);
    for (int i = 0; i < kChunk; ++i) {
      const float decay = i < count ? task_.decay(first + i) : 1;
      beta_[i] = i < count ? task_.beta(first + i) : 0;
      from_start_[i] = i ? from_start_[i - 1] * decay : decay;
      for (int j = 0; j < kChunk; j += kLanes) {
        const Floats so_far = lane_numbers() + j == i ? splat(1.0f) : load(to_end_ + j) * decay;
        store(to_end_ + j, so_far);
        store(pairs_[i] + j, load(pairs_[i] + j) * so_far * beta_[i]);
        store(pairs_[kChunk + i] + j, load(pairs_[kChunk + i] + j) * so_far);
      }
    }
  }

  // Takes the columns of one panel through the chunk, and leaves their outputs in the place of their values.
  void advance(Index column, Index end) {
    multiply_tokens(column, end, state_.from(0),
                    [this, column](Index i, Index j) FAC_LAMBDA { return reads_[i] + (j - column); });
    for (Index j = column; j < end; j += kLanes) solve(j - column, values_ + j);
    const auto updates = [this, column](Index) FAC_LAMBDA {
      return [this, column](Index token, Index j) FAC_LAMBDA { return load(reads_[token] + (j - column)); };
    };
    const auto keys = [keys = keys_, stride = key_stride_](Index c, Index token)
                          FAC_LAMBDA { return keys[token * stride + c]; };
    const auto state = [panel = state_.at(0, column), column](Index c, Index j)
                           FAC_LAMBDA { return panel + c * kPanel + (j - column); };
    multiply(
        task_.head_dim, column, end, kChunk, keys, updates,
        [state, decay = from_start_[kChunk - 1]](Index c, Index j) FAC_LAMBDA { return load(state(c, j)) * decay; },
        [state](Index c, Index j, Floats sum) FAC_LAMBDA { store(state(c, j), sum); });
  }

  // Forward substitution on one vector of columns. Each key's read gives way to its update, decayed to the chunk's end.
  void solve(Index lane, float* values) {
    Floats updates[kChunk];
    FAC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      Floats update = beta_[i] * (load(values + i * value_stride_) - from_start_[i] * load(reads_[i] + lane));
      Floats out = from_start_[i] * load(reads_[kChunk + i] + lane);
      FAC_UNROLL
      for (int j = 0; j < i; ++j) {
        update -= pairs_[i][j] * updates[j];
        out += pairs_[kChunk + i][j] * updates[j];
      }
      updates[i] = update;
      store(values + i * value_stride_, out + pairs_[kChunk + i][i] * update);
      store(reads_[i] + lane, update * to_end_[i]);
    }
  }

  const DeltaTask& task_;
  const DeltaProblem& problem_ = task_.problem;
  Scratch scratch_;
  const Index key_stride_ = task_.depth + 16, value_stride_ = task_.width + 16;  // out of each other's cache sets
  float* const keys_ = scratch_.take<float>(2 * kChunk * key_stride_);           // and after them, the queries
  float* const values_ = scratch_.take<float>(kChunk * value_stride_);
  const Panels<float> transposed_keys_{scratch_.take<float>(Panels<float>::words(task_.depth, kChunk)), task_.depth};
  const Panels<float> state_{scratch_.take<float>(Panels<float>::words(task_.head_dim, task_.width)), task_.head_dim};
  alignas(64) float pairs_[2 * kChunk][kChunk];  // beta * overlap, then scores
  alignas(64) float reads_[2 * kChunk][kPanel];  // of the incoming state: by the keys, then by the queries
  alignas(64) float to_end_[kChunk];
  float from_start_[kChunk], beta_[kChunk];
};

}  // namespace fac::FAC_ISA
