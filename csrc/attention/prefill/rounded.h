// The two products in int16, which many processors multiply twice as fast as fp32.
//
// A row takes a tile in fp32 instead if the rounding could show in its output, or if anything is not finite. That
// depends on the row and on the tile's tokens up to its last visible one, never on later tokens or on other rows.
#pragma once

#include "attention/prefill/packed.h"
#include "matmul/rounding.h"

namespace fac::FAC_ISA {

// The relative error, as a root mean square, of rounding to the result's precision.
FAC_INLINE float output_rounding(const Problem& problem) { return 0.425f / (1 << problem.precision); }

// Staging for a RowGroup. Reading leaves the end of each row as it finds it.
FAC_INLINE float* zeroed_rows(Index floats, Scratch& scratch) {
  float* rows = scratch.take<float>(kLanes * floats);
  for (Index i = 1; i <= kLanes; ++i) store(rows + i * floats - kLanes, Floats{});
  return rows;
}

// Splits a block's rows by rounds(i), and gives each part that has any rows to its function.
template <class Rounds, class Rounded, class Exact>
FAC_INLINE void split_rows(const RowBlock& block, Rounds rounds, Rounded rounded, Exact exact) {
  RowSubset parts[2];
  for (Index i = 0; i < block.count; ++i) rounds(i) ? parts[0].add(i) : parts[1].add(i);
  if (parts[0].count) rounded(parts[0]);
  if (parts[1].count) exact(parts[1]);
}

template <class Pair>
class RoundedKeys {
 public:
  RoundedKeys(const Reader& reader, Index tile_keys, Scratch& scratch)
      : reader_(reader),
        exact_(reader, tile_keys, scratch),
        depth_(ceil_div(reader.depth<float>(), 2)),
        words_(round_up(depth_, kLanes)),
        stride_(spread_stride(words_)),
        keys_{scratch.take<Pair>(Panels<Pair>::words(words_, tile_keys)), words_},
        staged_(scratch.take<Pair>(kRowsPerBlock * stride_)),
        floats_(zeroed_rows(2 * words_, scratch)) {}

  Index query_words() const { return words_ + 1; }  // the step follows

  void load_queries(PrefillRow* const* rows, Index count) const {
    for (Index first = 0; first < count; first += kLanes) {
      const RowGroup group{floats_, std::min<Index>(kLanes, count - first), 2 * words_};
      float* floats[kLanes];
      Pair* pairs[kLanes];
      for (Index i = 0; i < group.count; ++i) {
        floats[i] = floats_ + i * group.floats;
        pairs[i] = static_cast<Pair*>(rows[first + i]->q);
      }
      reader_.read_queries(rows + first, group.count, floats);
      const Floats steps = round_rows(group, reader_.problem.q.dtype == Dtype::bfloat16, pairs);
      for (Index i = 0; i < group.count; ++i) store(pairs[i] + words_, steps[i]);
    }
  }

  void pack() {
    Pair* pairs[kLanes];
    for (Index i = 0; i < kLanes; ++i) pairs[i] = staged_ + i * stride_;
    reader_.for_each_group([&](Range part) {
      reader_.read_keys(part, floats_, 2 * words_);
      const bool narrow = reader_.problem.k.dtype == Dtype::bfloat16;
      store(steps_ + part.first, round_rows({floats_, part.size(), 2 * words_}, narrow, pairs));
      keys_.set_columns(part.first, staged_, stride_);
    });
    float largest = 0;
    for (Index n = 0; n < reader_.count(); ++n) largest_so_far_[n] = largest = std::max(largest, steps_[n]);
    packed_exactly_ = false;
  }

  void multiply_into(RowBlock& block, float scale) {
    // An error in a score is a relative error in its weight. With fp16's precision, the values need more of the budget.
    const Problem& problem = reader_.problem;
    const float limit = output_rounding(problem) * (problem.precision > kBFloat16Precision ? 1 : 1.5f) /
                        (kProductError * std::abs(scale));
    split_rows(
        block,
        [&](Index i) FAC_LAMBDA { return step_of(*block.rows[i]) * largest_so_far_[block.seen[i].end - 1] < limit; },
        [&](const RowSubset& subset) { multiply_rounded(block, subset); },
        [&](const RowSubset& subset) {
          if (!std::exchange(packed_exactly_, true)) exact_.pack();
          exact_.multiply_into(block, subset);
        });
  }

 private:
  FAC_INLINE float step_of(const PrefillRow& row) const { return read<float>(static_cast<Pair*>(row.q) + words_); }

  void multiply_rounded(RowBlock& block, const RowSubset& subset) const {
    float *lines[kRowsPerBlock], steps[kRowsPerBlock];
    for (Index i = 0; i < subset.count; ++i) {
      const PrefillRow& row = *block.rows[subset[i]];
      copy_words(row.q, words_, staged_ + i * stride_);
      lines[i] = block.line(subset[i]);
      steps[i] = step_of(row);
    }
    multiply(
        subset.count, widened(block.columns, kLanes), depth_, by_rows(staged_, stride_), keys_,
        [&lines, &steps, key_steps = steps_](Index i, Index j, Ints sum)
            FAC_LAMBDA { store(lines[i] + j, to_floats(sum) * steps[i] * load(key_steps + j)); },
        block.prefetching());
  }

  const Reader& reader_;
  const PackedKeys<float> exact_;
  const Index depth_, words_, stride_;
  const Panels<Pair> keys_;
  Pair* const staged_;
  float* const floats_;
  bool packed_exactly_ = false;
  alignas(64) float steps_[kMostTileKeys];
  float largest_so_far_[kMostTileKeys];
};

// Each token's values have a step, which goes into its weights. Each row's weights within the tile then get one too.
template <class Pair>
class RoundedValues {
 public:
  RoundedValues(const Reader& reader, Index tile_keys, Scratch& scratch)
      : reader_(reader),
        exact_(reader, tile_keys, scratch),
        columns_(reader.value_floats()),
        stride_(spread_stride(columns_)),
        values_(scratch.take<Pair>(tile_keys / 2 * stride_)),
        weights_(scratch.take<Pair>(kRowsPerBlock * kWeightStride)),
        floats_(zeroed_rows(round_up(columns_, 2 * kLanes), scratch)) {}

  void pack() {
    const Index count = reader_.count();
    store(steps_ + round_up(count, 2 * kLanes) - kLanes, Floats{});
    reader_.for_each_group([&](Range part) { round_group(part); });
    // An odd token does little harm, but channels that are always far below the largest would lose their digits.
    const float limit = 1.25f * output_rounding(reader_.problem);
    float excess = 0;
    for (Index n = 0; n < count; ++n) excess_[n] = excess += excess_[n] - limit * limit;
    packed_exactly_ = false;
  }

  void add_to_outputs(RowBlock& block) {
    // The largest weight is 1. With little else, the output is almost that key's value, whose small channels would show
    // the rounding. That is much sooner so in fp16.
    const float least_rest = reader_.problem.precision > kBFloat16Precision ? 0.25f : 0x1p-8f;
    split_rows(
        block,
        [&](Index i) FAC_LAMBDA {
          const bool peaked = block.total[i] >= 1 && block.total[i] < 1 + least_rest;
          return excess_[block.seen[i].end - 1] <= 0 && !peaked;
        },
        [&](const RowSubset& subset) { add_rounded(block, subset); },
        [&](const RowSubset& subset) {
          if (!std::exchange(packed_exactly_, true)) exact_.pack();
          exact_.add_to_outputs(block, subset);
        });
  }

 private:
  // The length of the weights is at most kMostElement steps, and that of a channel within the tile at most 2^16.
  static constexpr float kMostValue = 4096;
  static_assert(kMostValue * kMostValue * kMostTileKeys <= 0x1p32f);
  static constexpr Index kWeightStride = spread_stride(kMostTileKeys / 2);

  void round_group(Range part) {
    const RowGroup group{floats_, part.size(), round_up(columns_, 2 * kLanes)};
    reader_.read_values(part, floats_, group.floats);
    const Floats largest = group.largest();
    Floats steps = largest * (1 / kMostValue);
    if (reader_.problem.v.dtype == Dtype::bfloat16) steps = next_power_of_two(steps);
    // Beyond this range, the squares of the weights could overflow or vanish.
    const Ints usable = largest >= 0x1p-24f && largest < 0x1p50f;
    const Floats error = steps * 0.289f / typical_size(group);
    store(steps_ + part.first, usable ? steps : 0);
    store(excess_ + part.first, usable ? error * error : largest == 0 ? Floats{} : splat(kInfinity));

    const Floats inverses = 1 / steps;
    for (Index n = 0; n < group.count; n += 2) {
      // A word pairs one channel of two keys. Whatever a token without a step turns into, its weight is zero.
      const float *first = group.row(n), *second = group.row(n + 1);
      const float first_inverse = inverses[n], second_inverse = inverses[n + 1];
      Pair* pairs = values_ + (part.first + n) / 2 * stride_;
      for (Index c = 0, columns = columns_; c < columns; c += kLanes) {
        const Floats low = load(first + c) * first_inverse + kRounder,
                     high = load(second + c) * second_inverse + kRounder;
        store(pairs + c, (Words(low) & 0xffff) | Words(high) << 16);
      }
    }
  }

  // The standard deviation of normal values, from a mean in which outliers count for no more than the plain mean.
  Floats typical_size(const RowGroup& group) const {
    const float share = 1.0f / reader_.problem.head_dim_v();
    const Floats mean = group.fold_rows([](Index, Floats x) FAC_LAMBDA { return magnitude_of(x); }, kAdd) * share;
    const auto clipped = [&](Index i, Floats x) FAC_LAMBDA { return minimum(magnitude_of(x), splat(mean[i])); };
    return group.fold_rows(clipped, kAdd) * (share / 0.557f);
  }

  void add_rounded(RowBlock& block, const RowSubset& subset) const {
    float *outs[kRowsPerBlock], rescale[kRowsPerBlock];
    alignas(64) float steps[kRowsPerBlock];
    for (Index i = 0; i < subset.count; ++i) {
      outs[i] = block.rows[subset[i]]->out;
      rescale[i] = block.rescale[subset[i]];
    }
    for (Index first = 0; first < subset.count; first += kLanes)
      store(steps + first, round_weights(block, subset, first));
    const Range words = weighted_words<Pair>(block);
    multiply(
        subset.count, {0, columns_}, words.size(), by_rows(weights_ + words.first, Fixed<kWeightStride>()),
        by_rows(values_ + words.first * stride_, stride_),
        [&outs, &rescale, &steps](Index i, Index j, Ints sum)
            FAC_LAMBDA { store(outs[i] + j, load(outs[i] + j) * rescale[i] + to_floats(sum) * steps[i]); },
        block.prefetching());
  }

  // Rounds up to kLanes of the subset's lines, from `first` on, and returns their steps.
  Floats round_weights(const RowBlock& block, const RowSubset& subset, Index first) const {
    const Range columns = weighted_columns<Pair>(block);
    const Index count = std::min<Index>(kLanes, subset.count - first);
    Floats squares[kLanes];
    for (Index i = 0; i < kLanes; ++i) {
      Floats even{}, odd{};
      float* const line = block.line(subset[first + std::min(i, count - 1)]);
      for (Index j = columns.first; i < count && j < columns.end; j += 2 * kLanes) {
        const Floats a = load(line + j) * load(steps_ + j), b = load(line + j + kLanes) * load(steps_ + j + kLanes);
        store(line + j, a);
        store(line + j + kLanes, b);
        even += a * a;
        odd += b * b;
      }
      squares[i] = even + odd;
    }
    const Floats steps = square_root(fold_each(squares, kAdd) + 0x1p-116f) * (1 / kMostElement), inverses = 1 / steps;
    for (Index i = 0; i < count; ++i) {
      const float *const line = block.line(subset[first + i]), inverse = inverses[i];
      Pair* pairs = weights_ + (first + i) * kWeightStride + columns.first / 2;
      for (Index j = columns.first; j < columns.end; j += 2 * kLanes, pairs += kLanes) {
        store(pairs, to_pairs<Pair>(load(line + j) * inverse, load(line + j + kLanes) * inverse));
      }
    }
    return steps;
  }

  const Reader& reader_;
  const PackedValues<float> exact_;
  const Index columns_, stride_;
  Pair *const values_, *const weights_;
  float* const floats_;
  bool packed_exactly_ = false;
  alignas(64) float steps_[kMostTileKeys];
  alignas(64) float excess_[kMostTileKeys];  // of the squared relative errors over their limit, summed up to each token
};

}  // namespace fac::FAC_ISA
