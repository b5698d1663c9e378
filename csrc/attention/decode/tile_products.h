// The two products of decode, for the rows that see one tile: queries with keys, and weights with values.
//
// Against an int8 or int4 cache, a query or a line of weights is rounded to int16. Where that rounding could show in
// the output, as it does beside an outlier channel or an attention sink, what it left is rounded and multiplied too.
// Each row decides that for itself, so its bits do not depend on the other rows.
#pragma once

#include <cmath>

#include "attention/decode/stored.h"
#include "matmul/rounding.h"

namespace fac::FAC_ISA {

constexpr Index kMostListedRows = 48;  // for each head

// The rows of a task that see a tile: as many for each of its heads, and one head's after another's.
struct Listed {
  const Index* rows;
  Index heads, per_head;
  Index columns;  // padded to whole pairs of vectors

  Index count() const { return heads * per_head; }
  Range of_head(Index head) const { return {head * per_head, (head + 1) * per_head}; }
};

// A relative error that is lost in the rounding of the output.
inline float negligible_error(const Problem& problem) {
  return problem.out.dtype == Dtype::bfloat16 ? 0x1p-10f : 0x1p-13f;
}

FAC_INLINE Floats load_sums(const float* sums, bool integers) {
  return integers ? to_floats(read<Ints>(sums)) : load(sums);
}

inline float largest_magnitude(const float* values, Index count) {
  Floats largest{};
  for (Index c = 0; c < count; c += kLanes) largest = maximum(magnitude_of(load(values + c)), largest);
  return fold(largest, kMaximum);
}

// Unlike the largest magnitude, this is not set by one outlier channel.
inline float typical_peak(const float* values, Index count) {
  Floats total{};
  for (Index c = 0; c < count; c += kLanes) total += magnitude_of(load(values + c));
  return sum_of(total) * (3.0f / count);
}

class KeyProducts {
 public:
  KeyProducts(const Problem& problem, const Tensor& q, const Stored& keys, Index rows, Index most_listed,
              Scratch& scratch)
      : q_(q),
        keys_(keys),
        integers_(keys.products.largest_integer > 0),
        negligible_(negligible_error(problem)),
        queries_(scratch.take<Query>(rows)),
        words_(scratch.take<float>(rows * keys.padded_channels)),
        staged_(scratch.take<float>(keys.padded_channels)),
        lines_(scratch.take<float>((most_listed + kMostListedRows) * kDecodeLine)),
        rest_lines_(lines_ + most_listed * kDecodeLine),
        listed_(scratch.take<const void*>(most_listed)) {}

  // `head_k` counts from the task's first.
  void load_query(Index row, Slot slot, Index head, Index head_k, float softmax_scale) {
    const Index padded = keys_.padded_channels;
    load_row(q_, q_.at(slot.row, slot.token, head), keys_.channels, staged_);
    keys_.scale_channels(staged_, head_k);
    keys_.products.arrange_query(staged_, keys_.channels);
    Query& query = queries_[row];
    query.step = keys_.products.round(staged_, padded, words(row));
    if (!integers_) return;
    Floats squares{};
    for (Index c = 0; c < padded; c += kLanes) {
      const Floats rest = load(staged_ + c) * (1 / query.step);
      squares += rest * rest;
    }
    query.error = std::sqrt(sum_of(squares)) * query.step * keys_.products.largest_integer * std::abs(softmax_scale);
    query.rest_step = keys_.products.round(staged_, padded, rest_words(row));
  }

  void multiply(const Listed& listed, bool prefetches) {
    for (Index i = 0; i < listed.count(); ++i) listed_[i] = words(listed.rows[i]);
    keys_.products.dot(keys_.sweep({0, listed.heads}, listed.per_head, prefetches), listed_, lines_);
  }

  // Turns one head's lines from sums into products.
  void finish_head(const Listed& listed, Index head) {
    if (!keys_.scaled()) return;
    alignas(64) float factors[kDecodeKeys];
    keys_.column_scales(head, factors);
    const Range rows = listed.of_head(head);
    for (Index i = rows.first; i < rows.end; ++i) {
      const float step = queries_[listed.rows[i]].step;
      for (float *sums = line(i), *factor = factors; factor < factors + listed.columns;
           sums += kLanes, factor += kLanes) {
        store(sums, load_sums(sums, integers_) * step * load(factor));
      }
    }
    if (integers_) add_rests(listed, head, factors, largest_magnitude(factors, listed.columns));
  }

  float* line(Index i) const { return lines_ + i * kDecodeLine; }

 private:
  struct Query {
    float step, rest_step;
    float error;  // that its rounding leaves in the score of a key whose stored values are all at their limit
  };

  float* words(Index row) const { return words_ + row * keys_.padded_channels; }
  float* rest_words(Index row) const { return words(row) + keys_.padded_channels / 2; }

  void add_rests(const Listed& listed, Index head, const float* factors, float largest_factor) {
    Index chosen[kMostListedRows], count = 0;
    for (Index i = listed.of_head(head).first; i < listed.of_head(head).end; ++i) {
      if (!(queries_[listed.rows[i]].error * largest_factor > negligible_)) continue;
      listed_[count] = rest_words(listed.rows[i]);
      chosen[count++] = i;
    }
    if (!count) return;
    keys_.products.dot(keys_.sweep({head, head + 1}, count, false), listed_, rest_lines_);
    for (Index n = 0; n < count; ++n) {
      const float step = queries_[listed.rows[chosen[n]]].rest_step, *rest = rest_lines_ + n * kDecodeLine;
      float* products = line(chosen[n]);
      for (Index j = 0; j < listed.columns; j += kLanes) {
        store(products + j, load(products + j) + load_sums(rest + j, true) * step * load(factors + j));
      }
    }
  }

  const Tensor& q_;
  const Stored& keys_;
  const bool integers_;
  const float negligible_;
  Query* const queries_;
  float *const words_, *const staged_, *const lines_, *const rest_lines_;
  const void** const listed_;
};

class ValueProducts {
 public:
  ValueProducts(const Problem& problem, const Stored& values, Index rows, Index most_listed, Scratch& scratch)
      : values_(values),
        integers_(values.products.largest_integer > 0),
        negligible_(negligible_error(problem)),
        floats_(values.padded_channels),
        outs_(scratch.take<float>(rows * floats_)),
        sums_{scratch.take<float>(most_listed * round_up(floats_, kSumsPanel)), 0},
        words_(scratch.take<float>(most_listed * kDecodeLine)),
        steps_(scratch.take<float>(most_listed)) {
    std::memset(outs_, 0, rows * floats_ * sizeof(float));
  }

  // Takes one head's weights. They lie in `lines`, which must last until `multiply`.
  void set_weights(const Listed& listed, Index head, float* lines) {
    alignas(64) float factors[kDecodeKeys];
    if (values_.scaled()) values_.column_scales(head, factors);
    for (Index i = listed.of_head(head).first; i < listed.of_head(head).end; ++i) {
      if (values_.scaled()) scale_row(lines + i * kDecodeLine, listed.columns, factors);
      steps_[i] = values_.products.round(lines + i * kDecodeLine, listed.columns, words_ + i * kDecodeLine);
    }
  }

  // Shrinks each listed row's output by its `rescale`, and adds the tile's weighted values.
  void multiply(const Listed& listed, float* lines, const float* rescale, bool prefetches) {
    weigh({0, listed.heads}, listed.per_head, prefetches);
    for (Index i = 0; i < listed.count(); ++i) add(listed.rows[i], rescale[i], i, steps_[i]);
    if (!integers_) return;
    // Each weight is off by up to half a step. That is at random, unless many are alike, as they are beside a sink.
    const float at_random = 0.3f * std::sqrt(float(listed.columns));
    for (Index head = 0; head < listed.heads; ++head) {
      Index chosen[kMostListedRows], count = 0;
      for (Index i = listed.of_head(head).first; i < listed.of_head(head).end; ++i) {
        Floats rests{};
        for (Index j = 0; j < listed.columns; j += kLanes) rests += load(lines + i * kDecodeLine + j);
        const float error = std::max(at_random * steps_[i], std::abs(sum_of(rests))) * values_.products.largest_integer;
        if (!(error > negligible_ * typical_peak(out(listed.rows[i]), floats_))) continue;
        steps_[i] = values_.products.round(lines + i * kDecodeLine, listed.columns, words_ + count * kDecodeLine);
        chosen[count++] = i;
      }
      if (count) weigh({head, head + 1}, count, false);
      for (Index n = 0; n < count; ++n) add(listed.rows[chosen[n]], 1, n, steps_[chosen[n]]);
    }
  }

  // The weighted sum of the values, in the order of its channels. `head_k` counts from the task's first.
  const float* finish_row(Index row, Index head_k) const {
    values_.products.arrange_output(out(row), values_.channels);
    values_.scale_channels(out(row), head_k);
    return out(row);
  }

  float* out(Index row) const { return outs_ + row * floats_; }

 private:
  // Each tile's sums start from zero, so that small terms are not lost against a long sequence's total.
  void weigh(Range heads, Index per_head, bool prefetches) {
    sums_.rows = heads.size() * per_head;
    std::memset(sums_.data, 0, sums_.rows * round_up(floats_, kSumsPanel) * sizeof(float));
    values_.products.weigh(values_.sweep(heads, per_head, prefetches), words_, sums_);
  }

  void add(Index row, float rescale, Index i, float step) const {
    const TileSums sums = sums_;
    float* total = out(row);
    for (Index c = 0, end = floats_; c < end; c += kLanes) {
      store(total + c, load(total + c) * rescale + load_sums(sums.at(i, c), integers_) * step);
    }
  }

  const Stored& values_;
  const bool integers_;
  const float negligible_;
  const Index floats_;
  float* const outs_;
  TileSums sums_;
  float *const words_, *const steps_;
};

}  // namespace fac::FAC_ISA
