// From dot products to scores: scale, softcap, ALiBi and the mask. Both passes share these rules.
#pragma once

#include <limits>

#include "attention/dropout.h"
#include "simd/formats.h"
#include "simd/vec_math.h"

namespace fac::FAC_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// One query under one head.
struct Row {
  Range visible;
  Index query, head;
  int32_t diagonal;
  float alibi_slope;
  uint32_t dropout_hash;
};

// What is common to the rows of one sequence and key head.
class ScoreRules {
 public:
  ScoreRules(const Problem& problem, Index sequence, Index head_k)
      : dropout(problem), problem_(problem), sequence_(sequence), softcap_(problem.softcap) {
    const Tensor& descale = problem.qk_descale;
    scale = problem.softmax_scale * (descale ? load_scalar(descale, descale.at(0, 0, sequence, head_k)) : 1);
    plain = scale > 1e-20f && !softcap_ && !problem.alibi_slopes;
    to_log2 = plain ? scale * kLog2E : kLog2E;
    coarse = problem.precision <= kBFloat16Precision;
  }

  FAC_INLINE void describe(Row& row, Index query, Index head) const {
    const Sequence& sequence = problem_.sequences[sequence_];
    const Tensor& slopes = problem_.alibi_slopes;
    row.visible = problem_.visible_keys(sequence, query);
    row.query = query;
    row.head = head;
    row.diagonal = query + sequence.seqlen_k - sequence.seqlen_q;
    row.alibi_slope = slopes ? load_scalar(slopes, slopes.at(0, 0, sequence_, head)) : 0;
    row.dropout_hash = dropout.row_hash(sequence_, head, query);
  }

  // For `key` and the keys after it.
  FAC_INLINE Floats score(const Row& row, Index key, Floats products, Floats& derivative) const {
    return score(row, lane_numbers() + int32_t(key), products, derivative);
  }

  // The scores of these keys, and their derivatives by the products.
  FAC_INLINE Floats score(const Row& row, Ints keys, Floats products, Floats& derivative) const {
    Floats scores = products * scale;
    derivative = splat(scale);
    if (softcap_) {
      const Floats capped = tanh(products * (scale / softcap_));
      scores = capped * softcap_;
      derivative *= 1.0f - capped * capped;
    }
    const Floats offset = to_floats(keys - row.diagonal);
    return scores - maximum(offset, -offset) * row.alibi_slope;
  }

  Dropout dropout;
  float scale;
  bool plain;     // a score is a positive multiple of its product, so the scale can wait until the exponential
  float to_log2;  // multiplies a product if plain, and a score otherwise
  bool coarse;    // the output is too narrow to show the error of a coarse exponential

 private:
  const Problem& problem_;
  Index sequence_;
  float softcap_;
};

// The columns of a tile that a row sees.
FAC_INLINE Range columns_seen(const Row& row, Range keys) {
  const Range seen = row.visible.within(keys);
  return {seen.first - keys.first, seen.end - keys.first};
}

// The columns that any of the rows sees.
template <class AnyRow>
FAC_INLINE Range columns_seen(AnyRow* const* rows, Index count, Range keys) {
  Range all = columns_seen(*rows[0], keys);
  for (Index i = 1; i < count; ++i) {
    const Range seen = columns_seen(*rows[i], keys);
    all = {std::min(all.first, seen.first), std::max(all.end, seen.end)};
  }
  return all;
}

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
