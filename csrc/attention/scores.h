// From dot products to scores: scale, softcap, ALiBi, the bias and the masks. Both passes share these rules.
#pragma once

#include <limits>

#include "attention/dropout.h"
#include "attention/masks.h"
#include "attention/tiles.h"
#include "simd/formats.h"
#include "simd/vec_math.h"

namespace fac::FAC_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// One query under one head.
struct Row : Extent {
  Index query, head;
  int32_t diagonal;
  float alibi_slope;
  uint32_t dropout_hash;
};

// The key in each column of a tile.
struct ColumnKeys {
  Range all;              // within which they lie
  const int32_t* listed;  // null if they are consecutive

  FAC_INLINE Ints from(Index column) const {
    return listed ? load(listed + column) : lane_numbers() + int32_t(all.first + column);
  }
};

FAC_INLINE ColumnKeys keys_of(const Tile& tile) { return {tile.keys, tile.gathered ? tile.chosen : nullptr}; }

FAC_INLINE bool has_holes(const Row& row, ColumnKeys keys) { return row.holes.within(keys.all).size(); }

// What is common to the rows of one sequence and key head.
class ScoreRules {
 public:
  ScoreRules(const Problem& problem, Index sequence, Index head_k)
      : dropout(problem), problem_(problem), sequence_(sequence), softcap_(problem.softcap) {
    const Tensor& descale = problem.qk_descale;
    scale = problem.softmax_scale * (descale ? load_scalar(descale, descale.at(0, 0, sequence, head_k)) : 1);
    plain = scale > 1e-20f && !softcap_ && !problem.alibi_slopes && !problem.attn_bias;
    to_log2 = plain ? scale * kLog2E : kLog2E;
    coarse = problem.precision <= kBFloat16Precision;
  }

  FAC_INLINE void describe(Row& row, Index query, Index head) const {
    const Sequence& sequence = problem_.sequences[sequence_];
    const Tensor& slopes = problem_.alibi_slopes;
    static_cast<Extent&>(row) = problem_.extent(sequence, query);
    row.query = query;
    row.head = head;
    row.diagonal = query + sequence.seqlen_k - sequence.seqlen_q;
    row.alibi_slope = slopes ? load_scalar(slopes, slopes.at(0, 0, sequence_, head)) : 0;
    row.dropout_hash = dropout.row_hash(sequence_, head, query);
  }

  // Turns a line of products into scores, unless the rules are plain, and sets those in a dense mask's holes to -inf.
  // The columns are whole vectors. A softcap, which alone makes them vary, sets the derivatives by the products.
  FAC_INLINE void score(const Row& row, ColumnKeys keys, Range columns, float* line,
                        float* derivatives = nullptr) const {
    const Line one{&row, line};
    if (changes(row, keys)) change_lines(&one, 1, keys, columns, derivatives);
  }

  // The same for up to kLanes rows, whose lines are `stride` apart. Returns whether any line changed.
  template <class AnyRow>
  FAC_INLINE bool score(AnyRow* const* rows, Index count, ColumnKeys keys, Range columns, float* first,
                        Index stride) const {
    if (plain && problem_.dense_masks.empty()) return false;
    Line lines[kLanes], *end = lines;
    for (Index i = 0; i < count; ++i) {
      if (changes(*rows[i], keys)) *end++ = {rows[i], first + i * stride};
    }
    if (end != lines) change_lines(lines, end - lines, keys, columns, nullptr);
    return end != lines;
  }

  Dropout dropout;
  float scale;
  bool plain;     // a score is a positive multiple of its product, so the scale can wait until the exponential
  float to_log2;  // multiplies a product if plain, and a score otherwise
  bool coarse;    // the output is too narrow to show the error of a coarse exponential

 private:
  struct Line {
    const Row* row;
    float* values;
  };

  FAC_INLINE bool changes(const Row& row, ColumnKeys keys) const { return !plain || has_holes(row, keys); }

  // Not inlined, so that it rounds alike for all of its callers.
  __attribute__((noinline)) void change_lines(const Line* lines, Index count, ColumnKeys keys, Range columns,
                                              float* derivatives) const {
    const bool with_bias = problem_.attn_bias && !softcap_ && !problem_.alibi_slopes;  // one step then scales and adds
    for (const Line* line = lines; !plain && line < lines + count; ++line) {
      if (!with_bias || !has_holes(*line->row, keys)) scale_line(*line->row, keys, columns, line->values, derivatives);
    }
    for (const DenseMask& mask : problem_.dense_masks) {
      const auto add_bias = [&, factor = with_bias ? scale : 1](auto format) FAC_LAMBDA {
        apply(mask, lines, count, keys, columns, [factor](const char* entries, Index j, Floats x) FAC_LAMBDA {
          const Floats bias = decltype(format)::load(entries, j);
          return bias == -kInfinity ? bias : x * factor + bias;  // x may be NaN
        });
      };
      if (mask.is_bias) {
        mask.x.dtype == Dtype::float64 ? add_bias(Float64()) : with_float_format(mask.x.dtype, add_bias);
      } else {
        apply(mask, lines, count, keys, columns, [](const char* flags, Index j, Floats x) FAC_LAMBDA {
          return load_int8_as_ints(flags + j) ? x : -kInfinity;
        });
      }
    }
  }

  // Replaces each vector x of the lines that have holes by change(entries, j, x), for the mask's entries from j on.
  template <class Change>
  FAC_INLINE void apply(const DenseMask& shared_mask, const Line* lines, Index count, ColumnKeys keys, Range columns,
                        Change change) const {
    const Range covered{keys.all.first + columns.first, keys.all.first + columns.end};
    const MaskRow first_row(shared_mask, problem_, sequence_, 0, 0);
    const Index head_stride = shared_mask.x.stride[1], query_stride = shared_mask.x.stride[2], size = columns.size(),
                bytes = shared_mask.bytes;
    alignas(64) char staged[kMostTileKeys * sizeof(double)];
    const Index room = keys.listed ? -1 : first_row.room_for(covered);
    for (Index i = 0, staged_offset = -1; i < count; ++i) {
      const Row& row = *lines[i].row;
      if (!has_holes(row, keys)) continue;
      const Index offset = row.head * head_stride + row.query * query_stride;
      if (offset > room && std::exchange(staged_offset, offset) != offset)
        MaskRow(shared_mask, problem_, sequence_, row.head, row.query)
            .gather(keys.listed, keys.all.first, columns, staged);
      const char* const entries = offset > room ? staged : first_row.at(covered.first) + offset;
      for (Index byte = 0; offset <= room && byte < size * bytes; byte += 64)
        __builtin_prefetch(entries + 2 * query_stride + byte);
      float* const line = lines[i].values + columns.first;
      _Pragma("GCC unroll 4") for (Index j = 0; j < size; j += kLanes)
          store(line + j, change(entries, j, load(line + j)));
    }
  }

  FAC_INLINE void scale_line(const Row& row, ColumnKeys keys, Range columns, float* line, float* derivatives) const {
    const float factor = scale, cap = softcap_, slope = row.alibi_slope;
    const int32_t diagonal = row.diagonal;
    for (Index j = columns.first; j < columns.end; j += kLanes) {
      Floats scores = load(line + j) * factor;
      if (cap) {
        const Floats capped = tanh(load(line + j) * (factor / cap));
        scores = capped * cap;
        if (derivatives) store(derivatives + j, factor * (1.0f - capped * capped));
      }
      const Floats offset = to_floats(keys.from(j) - diagonal);
      store(line + j, scores - maximum(offset, -offset) * slope);
    }
  }

  const Problem& problem_;
  Index sequence_;
  float softcap_;
};

// The columns of a tile that a listed row sees, from the first to the last.
FAC_INLINE Range columns_seen(const Row& row, const Tile& tile) {
  if (tile.gathered) return {0, tile.count};
  const Range seen = row.within(tile.keys);
  return {seen.first - tile.keys.first, seen.end - tile.keys.first};
}

// Notices whether any of the sums that a pass writes is not finite. See TileWalk.
class FiniteCheck {
 public:
  // `values` is read in whole vectors.
  FAC_INLINE void add(const float* values, Index count) {
    Floats sum{};
    for (Index c = 0; c < count; c += kLanes) sum += load(values + c);
    zeros_ += sum * 0.0f;
  }

  FAC_INLINE bool passed() const { return sum_of(zeros_) == 0; }

 private:
  Floats zeros_{};
};

FAC_INLINE Range widened(Range columns, Index step) {
  return {round_down(columns.first, step), round_up(columns.end, step)};
}

// Sets the part of `columns` that lies outside `seen` to `fill`.
FAC_INLINE void mask(float* line, Range columns, Range seen, float fill) {
  for (Index j = columns.first; j < seen.first; j += kLanes) {
    store(line + j, lane_numbers() < int32_t(seen.first - j) ? splat(fill) : load(line + j));
  }
  for (Index j = round_down(seen.end, kLanes); j < columns.end; j += kLanes) {
    store(line + j, lane_numbers() < int32_t(seen.end - j) ? load(line + j) : splat(fill));
  }
}

}  // namespace fac::FAC_ISA
