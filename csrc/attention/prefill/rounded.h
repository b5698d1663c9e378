// The two products in int16, which many processors multiply twice as fast as fp32.
//
// A row takes a tile in fp32 instead if the rounding could show in its output, or if anything is not finite. That
// depends on the row and on the tile's tokens up to its last visible one, never on later tokens or on other rows.
#pragma once

#include "attention/prefill/packed.h"
#include "matmul/rounding.h"

namespace fac::FAC_ISA {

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
    const float limit = kMostScoreStep / std::abs(scale);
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
    multiply_panels(
        subset.count, widened(block.columns, kLanes), depth_, by_rows(staged_, stride_), keys_,
        [&lines, &steps, key_steps = steps_](Index i, Index j, const auto& sums) FAC_LAMBDA {
          store_products<sizeof sums / sizeof *sums>(lines[i], j, [&, step = steps[i]](int n) FAC_LAMBDA {
            return to_floats(sums[n]) * step * load(key_steps + j + n * kLanes);
          });
        },
        block.prefetching());
  }

  const Reader& reader_;
  const PackedKeys<float> exact_;
  const Index depth_, words_, stride_;
  const Panels<Pair> keys_;
  Pair* const staged_;
  float* const floats_;
  bool packed_exactly_ = false;
  alignas(64) float steps_[kTileKeys<Pair>];
  float largest_so_far_[kTileKeys<Pair>];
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
        floats_(zeroed_rows(round_up(columns_, 2 * kLanes), scratch)),
        margins_(scratch.take<float>(columns_)) {
    for (int32_t n = 0; n < kTileKeys<Pair>; n += kLanes) {
      const Floats turns = to_floats(lane_numbers() + n) * 0.618034f;
      store(dither_ + n, turns - nearest_integer(turns));
    }
  }

  void pack() {
    store(steps_ + round_up(reader_.count(), 2 * kLanes) - kLanes, Floats{});
    clear_floats(margins_, columns_);
    usable_ = reader_.count();
    reader_.for_each_group([&](Range part) { round_group(part); });
    packed_exactly_ = false;
  }

  void add_to_outputs(RowBlock& block) {
    for (Index first = 0; first < block.count; first += kLanes) measure_weights(block, first);
    split_rows(
        block,
        [&](Index i) FAC_LAMBDA {
          const Index end = block.seen[i].end;
          return end <= usable_ && least_margins_[end - 1] >= 0 && !few_keys_decide(block, i);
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
  static_assert(kMostValue * kMostValue * kTileKeys<Pair> <= 0x1p32f);
  static constexpr float kCancelling = 1.5f;  // room for a channel whose values cancel better than its errors do
  static constexpr Index kWeightStride = spread_stride(kTileKeys<Pair> / 2);

  void round_group(Range part) {
    const RowGroup group{floats_, part.size(), round_up(columns_, 2 * kLanes)};
    reader_.read_values(part, floats_, group.floats);
    const Floats largest = group.largest();
    Floats steps = largest * (1 / kMostValue);
    if (reader_.problem.v.dtype == Dtype::bfloat16) steps = next_power_of_two(steps);
    // Beyond this range, the squares of the weights could overflow or vanish.
    const Ints usable = largest >= 0x1p-24f && largest < 0x1p50f;
    for (Index n = 0; n < group.count; ++n) {
      if (!usable[n] && largest[n] != 0) usable_ = std::min(usable_, part.first + n);
    }
    store(steps_ + part.first, usable ? steps : 0);

    const Floats inverses = usable ? 1 / steps : 0;
    Floats least[kLanes] = {};
    for (Index n = 0; n < group.count; n += 2) {
      // A word pairs one channel of two keys. Whatever a token without a step turns into, its weight is zero.
      Pair* pairs = values_ + (part.first + n) / 2 * stride_;
      const float step[] = {steps[n], steps[n + 1]}, inverse[] = {inverses[n], inverses[n + 1]};
      // Without the dither, a token that recurs would be rounded the same way each time, and its errors would add up.
      const float shift[] = {dither_[part.first + n], dither_[part.first + n + 1]};
      Floats lowest[2] = {};
      for (Index c = 0, columns = columns_; c < columns; c += kLanes) {
        Floats margins = load(margins_ + c), rounded[2];
        FAC_UNROLL
        for (int i = 0; i < 2; ++i) {
          const Floats x = load(group.row(n + i) + c);
          rounded[i] = x * inverse[i] + shift[i] + kRounder;
          margins += margin_of(x, kCancelling * (x - (rounded[i] - kRounder) * step[i]));
          lowest[i] = minimum(margins, lowest[i]);
        }
        store(margins_ + c, margins);
        store(pairs + c, (Words(rounded[0]) & 0xffff) | Words(rounded[1]) << 16);
      }
      least[n] = lowest[0], least[n + 1] = lowest[1];
    }
    store(least_margins_ + part.first, fold_each(least, kMinimum));
  }

  // Finds the sums and lengths of the weights times their tokens' steps, for up to kLanes lines from `first` on.
  void measure_weights(const RowBlock& block, Index first) {
    const Range columns = weighted_columns<Pair>(block);
    Floats sums[kLanes], squares[kLanes];
    for (Index i = 0; i < kLanes; ++i) {
      Floats sum{}, even{}, odd{};
      for (Index j = columns.first; first + i < block.count && j < columns.end; j += 2 * kLanes) {
        const float* const line = block.line(first + i);
        const Floats a = load(line + j) * load(steps_ + j), b = load(line + j + kLanes) * load(steps_ + j + kLanes);
        sum += a + b, even += a * a, odd += b * b;
      }
      sums[i] = sum, squares[i] = even + odd;
    }
    store(sums_ + first, fold_each(sums, kAdd));
    store(lengths_ + first, square_root(fold_each(squares, kAdd) + 0x1p-116f));
  }

  // Whether a handful of this tile's keys, such as sinks, make up much of the row's output. A channel in which their
  // values happen to be small would then show the rounding.
  FAC_INLINE bool few_keys_decide(const RowBlock& block, Index i) const {
    if (sums_[i] >= 5 * lengths_[i]) return false;
    Floats earlier{};
    for (Index c = 0; c < columns_; c += kLanes) earlier += magnitude_of(load(block.rows[i]->out + c));
    return lengths_[i] * kMostValue * columns_ > sum_of(earlier) * block.rescale[i];
  }

  void add_rounded(RowBlock& block, const RowSubset& subset) const {
    float *outs[kRowsPerBlock], rescale[kRowsPerBlock], steps[kRowsPerBlock];
    const Range columns = weighted_columns<Pair>(block), words = weighted_words<Pair>(block);
    for (Index i = 0; i < subset.count; ++i) {
      outs[i] = block.rows[subset[i]]->out;
      rescale[i] = block.rescale[subset[i]];
      steps[i] = lengths_[subset[i]] * (1 / kMostElement);
      const float *const line = block.line(subset[i]), inverse = 1 / steps[i];
      // Without the dither, equal weights would all be rounded the same way, and their errors would add up.
      const auto weight = [&](Index j)
                              FAC_LAMBDA { return load(line + j) * load(steps_ + j) * inverse + load(dither_ + j); };
      Pair* pairs = weights_ + i * kWeightStride + columns.first / 2;
      for (Index j = columns.first; j < columns.end; j += 2 * kLanes, pairs += kLanes) {
        store(pairs, to_pairs<Pair>(weight(j), weight(j + kLanes)));
      }
    }
    multiply(
        subset.count, {0, columns_}, words.size(), by_rows(weights_ + words.first, Fixed<kWeightStride>()),
        by_rows(values_ + words.first * stride_, stride_),
        [&outs, &rescale, &steps](Index i, Index j, Ints sum)
            FAC_LAMBDA { store(outs[i] + j, load(outs[i] + j) * rescale[i] + to_floats(sum) * steps[i]); },
        block.prefetching());
  }

  const Reader& reader_;
  const PackedValues<float> exact_;
  const Index columns_, stride_;
  Pair *const values_, *const weights_;
  float *const floats_, *const margins_;  // the margin_of each channel, over the tokens so far
  Index usable_ = 0;                      // the tokens before the first that cannot be rounded
  bool packed_exactly_ = false;
  alignas(64) float steps_[kTileKeys<Pair>], dither_[kTileKeys<Pair>];
  alignas(64) float least_margins_[kTileKeys<Pair>];  // among the channels, up to each token
  alignas(64) float sums_[kRowsPerBlock], lengths_[kRowsPerBlock];
};

}  // namespace fac::FAC_ISA
