// The two products of the forward pass when few rows meet each key, as in decode. Keys and values are read where they
// lie, with channels in the lanes, and are widened in registers. A scale is applied to whatever it is constant over.
//
// A block holds the rows of several key heads. It takes a few tokens at a time through all of those heads, so that
// memory is read almost in order.
#pragma once

#include "gemm.h"
#include "schedule.h"
#include "softmax.h"
#include "threads.h"

namespace fac::FAC_ISA {

constexpr Index kDirectRows = 12;  // with more rows to a key, packing pays
constexpr Index kDirectKeys = 128;
// Tokens taken through all heads at a time. The softmax leaves zero weights up to a whole run.
constexpr Index kRun = std::min(16, 2 * kLanes);
constexpr Index kAhead = 16;  // tokens between the prefetches and the arithmetic

// The keys, or the values, of a task's heads.
class Stored {
 public:
  static bool can_read(const Problem& problem, const Tensor& stored, const Tensor& scale, Index channels) {
    const bool by_token = scale.stride[1] || (scale.stride[0] && problem.block_table);
    return stored.stride[3] == element_bytes(stored.dtype) && channels % kLanes == 0 && !(by_token && scale.stride[3]);
  }

  Stored(const Tensor& stored, const Tensor& scale, Range heads)
      : dtype(stored.dtype),
        head_stride(stored.stride[2]),
        head_bytes(stored.shape[3] * stored.stride[3]),
        stored_(stored),
        scale_(scale),
        heads_(heads) {}

  // Each token's row at the first head. Repeats fill the last run, and the mask hides them.
  void locate(const Slot* slots, Index count) {
    for (Index n = 0; n < count; ++n) rows[n] = stored_.at(slots[n].row, slots[n].token, heads_.first);
    std::fill_n(rows + count, kRun, rows[count - 1]);
    for (Index n = 0; n < count; n += 2) __builtin_prefetch(rows[n]);  // starts the page-table walks side by side
    if (!by_token()) return;
    for (Index n = 0; n < count; ++n) {
      scales_[n] = scale_.at(slots[n].row, slots[n].token, heads_.first);
      __builtin_prefetch(scales_[n]);
    }
  }

  // Multiplies each line by its tokens' scales, or by what is left once they have been applied by channel.
  void scale_lines(const Block& block, const Sequence& sequence) const {
    if (!scale_) return;
    const Range columns = widened(block.columns, kLanes);
    const Index head_rows = block.count / heads_.size();
    const float unit = dtype == Dtype::uint8 ? kUnit<Float8> : 1;
    alignas(64) float factors[kDirectKeys] = {};
    for (Index h = 0; h < heads_.size(); ++h) {
      const Index offset = h * scale_.stride[2];
      if (!by_token()) {
        const float factor = scale_.stride[3] ? 1 : load_scalar(scale_, scale_.at(sequence.k_row, 0, heads_.first + h));
        for (Index n = columns.first; n < columns.end; n += kLanes) store(factors + n, splat(factor));
      } else if (scale_.dtype == Dtype::float32) {
        for (Index n = block.columns.first; n < block.columns.end; ++n) factors[n] = read<float>(scales_[n] + offset);
      } else {
        for (Index n = block.columns.first; n < block.columns.end; ++n)
          factors[n] = load_scalar(scale_, scales_[n] + offset);
      }
      for (Index n = columns.first; n < columns.end; n += kLanes) {
        const Floats factor = load(factors + n) * unit;
        for (Index i = h * head_rows; i < (h + 1) * head_rows; ++i)
          store(block.line(i) + n, load(block.line(i) + n) * factor);
      }
    }
  }

  // Multiplies a query or an output by the scales, if they go by channel.
  void scale_channels(float* row, Index channels, const Sequence& sequence, Index head, float* buffer) const {
    if (!scale_.stride[3]) return;
    load_row(scale_, scale_.at(sequence.k_row, 0, head), channels, buffer);
    scale_row(row, channels, buffer);
  }

  const Dtype dtype;
  const Index head_stride, head_bytes;
  const char* rows[kDirectKeys + kAhead + kRun];

 private:
  bool by_token() const { return !scale_.stride[3] && (scale_.stride[0] || scale_.stride[1]); }

  const Tensor &stored_, &scale_;
  const Range heads_;
  const char* scales_[kDirectKeys + kAhead];
};

// Prefetches a tile's keys, its values and the next tile's first keys, in the order in which they lie.
class RunPrefetcher {
 public:
  void clear() { count_ = run_ = token_ = byte_ = 0; }

  void add(const Stored& stored, Range tokens, Index heads) {
    for (Index n = tokens.first; n < tokens.end; n += kRun)
      runs_[count_++] = {stored.rows + n, heads * stored.head_bytes};
  }

  // A run is fetched as two streams side by side, which measured faster than one or four.
  FAC_INLINE void advance(Index bytes) {
    for (; bytes > 0 && run_ < count_; bytes -= kStreams * 64) {
      const Run& run = runs_[run_];
      FAC_UNROLL
      for (Index s = 0; s < kStreams; ++s) __builtin_prefetch(run.rows[token_ + s * (kRun / kStreams)] + byte_);
      if ((byte_ += 64) < run.bytes) continue;
      byte_ = 0;
      if (++token_ == kRun / kStreams) token_ = 0, ++run_;
    }
  }

 private:
  static constexpr Index kStreams = 2;
  struct Run {
    const char* const* rows;
    Index bytes;
  } runs_[(2 * kDirectKeys + kAhead) / kRun];
  Index count_, run_, token_, byte_;
};

// The products of some rows with a run of keys.
template <class Format, int Rows>
__attribute__((noinline)) void dot_keys(ForwardRow* const* rows, const char* const* keys, Index offset, Index channels,
                                        float* lines, RunPrefetcher& prefetcher) {
  constexpr int kKeys = std::min(kLanes, kRegisters / (Rows > 3 ? 8 : 4));
  const float* queries[Rows];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) queries[i] = static_cast<const float*>(rows[i]->q);
  Floats partial[Rows][kRun];
  for (Index first = 0; first < kRun; first += kKeys) {
    prefetcher.advance(kKeys * channels * Format::kBits / 8);
    Floats sums[Rows][kKeys] = {};
    const char* key[kKeys];
    FAC_UNROLL
    for (int n = 0; n < kKeys; ++n) key[n] = keys[first + n] + offset;
    const auto step = [&](Index c) FAC_LAMBDA {
      add_outer_product(
          sums, [&](int i) FAC_LAMBDA { return load(queries[i] + c); },
          [&](int n) FAC_LAMBDA { return Format::load(key[n], c); });
    };
    Index c = 0;
    for (; c + 4 * kLanes <= channels; c += 4 * kLanes) {
      FAC_UNROLL
      for (int j = 0; j < 4; ++j) step(c + j * kLanes);
    }
    for (; c < channels; c += kLanes) step(c);
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FAC_UNROLL
      for (int n = 0; n < kKeys; ++n) partial[i][first + n] = sums[i][n];
    }
  }
  for (int i = 0; i < Rows; ++i) {
    for (Index n = 0; n < kRun; n += kLanes) {
      store(lines + i * kLineStride + n,
            fold_each(partial[i] + n, [](Floats a, Floats b) FAC_LAMBDA { return a + b; }));
    }
  }
}

// Adds a run of `count` weighted values to some rows' outputs, for channels from `c` on, Vectors at a time.
template <class Format, int Rows, int Vectors>
FAC_INLINE void weigh_values(ForwardRow* const* rows, const char* const* values, Index offset, Index count, Index c,
                             Index channels, const float* lines, RunPrefetcher& prefetcher) {
  float* outs[Rows];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) outs[i] = rows[i]->out;
  for (; c + Vectors * kLanes <= channels; c += Vectors * kLanes) {
    prefetcher.advance(kRun * Vectors * kLanes * Format::kBits / 8);
    const auto weigh = [&](Index depth) FAC_LAMBDA {
      accumulate<Rows, Vectors>(
          0, 0, depth, [lines](Index i, Index n) FAC_LAMBDA { return lines[i * kLineStride + n]; },
          [values, at = offset + c * Format::kBits / 8](Index n, Index j)
              FAC_LAMBDA { return Format::load(values[n] + at, j); },
          [&](Index i, Index j) FAC_LAMBDA { return load(outs[i] + c + j); },
          [&](Index i, Index j, Floats sum) FAC_LAMBDA { store(outs[i] + c + j, sum); });
    };
    count == kRun ? weigh(kRun) : weigh(count);  // a constant depth unrolls cleanly
  }
  if constexpr (Vectors > 1) {
    if (c < channels)
      weigh_values<Format, Rows, Vectors / 2>(rows, values, offset, count, c, channels, lines, prefetcher);
  }
}

class DirectProducts {
 public:
  using Word = float;
  static constexpr Index kTileKeys = kDirectKeys;

  static bool can_run(const Problem& problem) {
    return !problem.qv && Stored::can_read(problem, problem.k, problem.k_scale, problem.head_dim()) &&
           Stored::can_read(problem, problem.v, problem.v_scale, problem.head_dim_v());
  }

  DirectProducts(const Problem& problem, const Task& task, Scratch& scratch)
      : problem_(problem),
        sequence_(problem.sequences[task.sequence]),
        heads_(task.heads_k.size()),
        end_(task.keys.end),
        keys_(problem.k, problem.k_scale, task.heads_k),
        values_(problem.v, problem.v_scale, task.heads_k),
        scales_(scratch.take<float>(std::max(problem.head_dim(), problem.head_dim_v()))) {}

  Index query_words() const { return problem_.head_dim(); }

  void load_query(const ForwardRow& row) const {
    float* q = static_cast<float*>(row.q);
    load_row(problem_.q, problem_.q.at(sequence_.q_row, sequence_.q_start + row.query, row.head), problem_.head_dim(),
             q);
    if (problem_.k_scale) keys_.scale_channels(q, problem_.head_dim(), sequence_, row.head / problem_.group(), scales_);
  }

  void start_tile(Range keys) {
    const Index count = keys.size(), beyond = problem_.sparse() ? 0 : std::min(kAhead, end_ - keys.end);
    Slot slots[kDirectKeys + kAhead];
    problem_.locate(sequence_, {keys.first, keys.end + beyond}, slots);
    keys_.locate(slots, count + beyond);
    values_.locate(slots, count);
    prefetcher_.clear();
    if (count == sequence_.seqlen_k && problem_.sequences.size() == 1) return;  // too short to gain from it
    prefetcher_.add(keys_, {kAhead, count}, heads_);
    prefetcher_.add(values_, {0, count}, heads_);
    prefetcher_.add(keys_, {count, count + beyond}, heads_);
  }

  void multiply_keys(const Block& block) {
    const Index channels = problem_.head_dim();
    for_each_run(keys_, block, [&](auto format, auto rows, Index row, Index offset, Index first) FAC_LAMBDA {
      dot_keys<decltype(format), rows()>(block.rows + row, keys_.rows + first, offset, channels,
                                         block.line(row) + first, prefetcher_);
    });
    keys_.scale_lines(block, sequence_);
  }

  void multiply_values(const Block& block) {
    const Index channels = problem_.head_dim_v();
    values_.scale_lines(block, sequence_);
    for (Index i = 0; i < block.count; ++i) {
      if (block.rescale[i] != 1) scale_row(block.rows[i]->out, channels, block.rescale[i]);
    }
    for_each_run(values_, block,
                 [&](auto format, auto rows, Index row, Index offset, Index first) __attribute__((noinline)) {
                   constexpr int kVectors = kRegisters == 32 || rows() <= 3 ? 4 : 2;
                   weigh_values<decltype(format), rows(), kVectors>(block.rows + row, values_.rows + first, offset,
                                                                    std::min(kRun, block.columns.end - first), 0,
                                                                    channels, block.line(row) + first, prefetcher_);
                 });
  }

  void finish_row(const ForwardRow& row) const {
    if (problem_.v_scale && row.max > std::numeric_limits<float>::lowest()) {  // an empty sequence's scales may be NaN
      values_.scale_channels(row.out, problem_.head_dim_v(), sequence_, row.head / problem_.group(), scales_);
    }
  }

 private:
  // Calls body(format, number of rows, first row, the head's offset in bytes, a run's first token) for up to four rows
  // of one head.
  template <class Body>
  void for_each_run(const Stored& stored, const Block& block, Body body) const {
    const Index head_rows = block.count / heads_;
    with_format(stored.dtype, [&](auto format) {
      for (Index first = round_down(block.columns.first, kRun); first < block.columns.end; first += kRun) {
        for (Index h = 0; h < heads_; ++h) {
          for (Index row = 0, count; row < head_rows; row += count) {
            count = next_rows<4>(head_rows - row);
            with_constant<4>(count, [&](auto rows) FAC_LAMBDA {
              body(format, rows, h * head_rows + row, h * stored.head_stride, first);
            });
          }
        }
      }
    });
  }

  const Problem& problem_;
  const Sequence& sequence_;
  const Index heads_, end_;
  Stored keys_, values_;
  RunPrefetcher prefetcher_;
  float* scales_;
};

}  // namespace fac::FAC_ISA
