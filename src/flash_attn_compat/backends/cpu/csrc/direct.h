// The two products of the forward pass when few rows meet each key, as in decode. Keys and values are read where they
// lie, with channels in the lanes, and are widened in registers. A scale is applied to whatever it is constant over.
#pragma once

#include "gemm.h"
#include "softmax.h"
#include "threads.h"

namespace fac::FAC_ISA {

constexpr Index kDirectRows = 12;  // with more rows to a key, packing pays
constexpr Index kDirectKeys = 64;

// The keys, or the values, of the tile at hand.
class StoredRows {
 public:
  StoredRows(const Tensor& stored, const Tensor& scale) : stored_(stored), scale_(scale) {}

  static bool can_read(const Problem& problem, const Tensor& stored, const Tensor& scale, Index channels) {
    bool contiguous = false;
    with_format(stored.dtype, [&](auto format) { contiguous = stored.stride[3] == kElementBytes<decltype(format)>; });
    const bool by_token = scale.stride[1] || (scale.stride[0] && problem.block_table);
    return contiguous && channels % kLanes == 0 && !(by_token && scale.stride[3]);
  }

  void start_tile(const Slot* slots, Index count, Index next_count) {
    for (Index n = 0; n < count + next_count; ++n) rows[n] = stored_.at(slots[n].row, slots[n].token, 0);
    // The last vector of keys is filled with repeats, which the mask then hides.
    std::fill_n(rows + count + next_count, 2 * kDirectKeys - count - next_count, rows[count - 1]);
  }

  Index offset(Index head) const { return head * stored_.stride[2]; }

  // Multiplies each line by its keys' scales, unless those go by channel.
  void scale_lines(const Block& block, const Slot* slots, Index head) const {
    if (!scale_) return;
    const Range columns = widened(block.columns, kLanes);
    const float unit = stored_.dtype == Dtype::uint8 ? kUnit<Float8> : 1;
    if (scale_.stride[3] || (!scale_.stride[0] && !scale_.stride[1])) {
      const float factor = scale_.stride[3] ? unit : unit * load_scalar(scale_, scale_.at(0, 0, head));
      for (Index i = 0; i < block.count; ++i) scale_row(block.line(i) + columns.first, columns.size(), factor);
      return;
    }
    alignas(64) float factors[kDirectKeys] = {};
    for (Index n = block.columns.first; n < block.columns.end; ++n) {
      factors[n] = unit * load_scalar(scale_, scale_.at(slots[n].row, slots[n].token, head));
    }
    for (Index i = 0; i < block.count; ++i)
      scale_row(block.line(i) + columns.first, columns.size(), factors + columns.first);
  }

  // Multiplies a query or an output by the scales, if they go by channel.
  void scale_channels(float* row, Index channels, const Sequence& sequence, Index head, float* buffer) const {
    if (!scale_.stride[3]) return;
    load_row(scale_, scale_.at(sequence.k_row, 0, head), channels, buffer);
    scale_row(row, channels, buffer);
  }

  const char* rows[2 * kDirectKeys];  // at head 0: this tile's, and then the next one's

 private:
  const Tensor &stored_, &scale_;
};

// Where to prefetch while reading key n: at rows[n] + offset.
struct Ahead {
  const char* const* rows;
  Index offset;
};

template <class Format, int Rows>
__attribute__((noinline)) void dot_keys(ForwardRow* const* rows, const char* const* keys, Index offset, Ahead ahead,
                                        Range columns, Index channels, float* lines) {
  constexpr int kKeys = std::min(kLanes, kRegisters / (Rows > 2 ? 8 : 4));
  const float* queries[Rows];
  for (int i = 0; i < Rows; ++i) queries[i] = static_cast<const float*>(rows[i]->q);
  const Index bytes = channels * Format::kBits / 8;
  for (Index column = columns.first; column < columns.end; column += kLanes) {
    Floats partial[Rows][kLanes];
    for (Index first = 0; first < kLanes; first += kKeys) {
      Floats sums[Rows][kKeys] = {};
      const char* key[kKeys];
      FAC_UNROLL
      for (int n = 0; n < kKeys; ++n) {
        key[n] = keys[column + first + n] + offset;
        for (Index byte = 0; byte < bytes; byte += 64)
          __builtin_prefetch(ahead.rows[column + first + n] + ahead.offset + byte);
      }
      Index c = 0;
      do {
        Floats loaded[kKeys];
        FAC_UNROLL
        for (int n = 0; n < kKeys; ++n) loaded[n] = Format::load(key[n], c);
        FAC_UNROLL
        for (int i = 0; i < Rows; ++i) {
          const Floats q = load(queries[i] + c);
          FAC_UNROLL
          for (int n = 0; n < kKeys; ++n) sums[i][n] += q * loaded[n];
        }
      } while ((c += kLanes) < channels);
      FAC_UNROLL
      for (int i = 0; i < Rows; ++i) {
        FAC_UNROLL
        for (int n = 0; n < kKeys; ++n) partial[i][first + n] = sums[i][n];
      }
    }
    for (int i = 0; i < Rows; ++i) {
      store(lines + i * kLineStride + column,
            fold_each(partial[i], [](Floats a, Floats b) FAC_LAMBDA { return a + b; }));
    }
  }
}

template <class Format, int Rows>
void weigh_values(const Block& block, Index row, const char* const* values, Index offset, Ahead ahead, Index channels) {
  constexpr int kVectors = kRegisters == 32 || Rows <= 2 ? 4 : 2;
  const Index first = block.columns.first, depth = block.columns.size();
  const float* weights = block.line(row) + first;
  const auto run = [&](auto vectors, Index column) FAC_LAMBDA {
    const Index byte = column * Format::kBits / 8;
    multiply_tile<Rows, vectors()>(
        0, 0, depth, [weights](Index i, Index n) FAC_LAMBDA { return weights[i * kLineStride + n]; },
        [values = values + first, at = offset + byte, next = ahead.rows + first, next_at = ahead.offset + byte](
            Index n, Index c) FAC_LAMBDA {
          if (c * Format::kBits % 512 == 0) __builtin_prefetch(next[n] + next_at + c * Format::kBits / 8);
          return Format::load(values[n] + at, c);
        },
        [&block, row, column](Index i, Index c)
            FAC_LAMBDA { return load(block.rows[row + i]->out + column + c) * block.rescale[row + i]; },
        [&block, row, column](Index i, Index c, Floats sum)
            FAC_LAMBDA { store(block.rows[row + i]->out + column + c, sum); });
  };
  Index column = 0;
  for (; column + kVectors * kLanes <= channels; column += kVectors * kLanes)
    run(std::integral_constant<int, kVectors>(), column);
  for (; column < channels; column += kLanes) run(std::integral_constant<int, 1>(), column);
}

class DirectProducts {
 public:
  using Word = float;

  static bool can_run(const Problem& problem) {
    return !problem.qv && StoredRows::can_read(problem, problem.k, problem.k_scale, problem.head_dim()) &&
           StoredRows::can_read(problem, problem.v, problem.v_scale, problem.head_dim_v());
  }

  static Index tile_keys(const Problem&) { return kDirectKeys; }

  DirectProducts(const Problem& problem, const Sequence& sequence, Scratch& scratch)
      : problem_(problem),
        sequence_(sequence),
        keys_(problem.k, problem.k_scale),
        values_(problem.v, problem.v_scale),
        scales_(scratch.take<float>(std::max(problem.head_dim(), problem.head_dim_v()))) {}

  Index query_words() const { return problem_.head_dim(); }

  void load_query(const ForwardRow& row, Index head_k) const {
    float* q = static_cast<float*>(row.q);
    load_row(problem_.q, problem_.q.at(sequence_.q_row, sequence_.q_start + row.query, row.head), problem_.head_dim(),
             q);
    keys_.scale_channels(q, problem_.head_dim(), sequence_, head_k, scales_);
  }

  void start_tile(Range keys, Range heads) {
    heads_ = heads;
    count_ = keys.size();
    const Index next_count = problem_.sparse() ? 0 : std::min(kDirectKeys, sequence_.seqlen_k - keys.end);
    problem_.locate(sequence_, {keys.first, keys.end + next_count}, slots_);
    keys_.start_tile(slots_, count_, next_count);
    values_.start_tile(slots_, count_, next_count);
  }

  void start_head(Index head) { head_ = head; }

  void multiply_keys(Block& block) const {
    const Ahead ahead{values_.rows, values_.offset(head_)};
    for_row_groups(problem_.k, block, [&](auto format, auto rows, Index row) {
      dot_keys<decltype(format), rows()>(block.rows + row, keys_.rows, keys_.offset(head_), ahead,
                                         widened(block.columns, kLanes), problem_.head_dim(), block.line(row));
    });
    keys_.scale_lines(block, slots_, head_);
  }

  void multiply_values(const Block& block) const {
    const bool last = head_ + 1 == heads_.end;
    const Ahead ahead{keys_.rows + (last ? count_ : 0), keys_.offset(last ? heads_.first : head_ + 1)};
    values_.scale_lines(block, slots_, head_);
    for_row_groups(problem_.v, block, [&](auto format, auto rows, Index row) {
      weigh_values<decltype(format), rows()>(block, row, values_.rows, values_.offset(head_), ahead,
                                             problem_.head_dim_v());
    });
  }

  void finish_row(const ForwardRow& row, Index head_k) const {
    if (row.max > std::numeric_limits<float>::lowest()) {  // an empty sequence's scales may be NaN
      values_.scale_channels(row.out, problem_.head_dim_v(), sequence_, head_k, scales_);
    }
  }

 private:
  template <class Body>
  static void for_row_groups(const Tensor& stored, const Block& block, Body body) {
    with_format(stored.dtype, [&](auto format) {
      for (Index row = 0, count; row < block.count; row += count) {
        count = next_rows<4>(block.count - row);
        with_constant<4>(count, [&](auto rows) { body(format, rows, row); });
      }
    });
  }

  const Problem& problem_;
  const Sequence& sequence_;
  StoredRows keys_, values_;
  float* scales_;
  Range heads_{};
  Index head_ = 0, count_ = 0;
  Slot slots_[2 * kDirectKeys];
};

}  // namespace fac::FAC_ISA
