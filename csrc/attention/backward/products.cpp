// The products in fp32, in pairs of bf16, and in pairs of int16.
//
// In int16, a row of q, k, v or dout is integers times a step of its own. Where a product sums over such rows, their
// steps move into the other operand, which is then scaled to a length at which no sum can overflow.
// A tile or a block in which any channel of a gradient would show that rounding is taken in fp32.
#include "attention/backward/products.h"

#include <cmath>
#include <new>
#include <utility>

#include "attention/scores.h"
#include "matmul/matmul.h"
#include "matmul/rounding.h"
#include "runtime/entries.h"

namespace fac::FAC_ISA {
namespace {

template <class Word>
constexpr bool kIntegers = std::is_same_v<Word, Int16Pair>;

// Rows an odd number of cache lines apart spread over all cache sets.
Index odd_lines(Index words) { return (ceil_div(words, 16) | 1) * 16; }

// Rows of one tensor, with the channels in words.
template <class Word>
struct Tokens {
  Tokens(Index channels, Index rows, Scratch& scratch)
      : channels(channels),
        words(round_up(ceil_div(channels, kPerWord<Word>), kLanes)),
        stride(odd_lines(words)),
        data(scratch.take<Word>(round_up(rows, kLanes) * stride)),
        steps(kIntegers<Word> ? scratch.take<float>(round_up(rows, 2 * kLanes) + kLanes) : nullptr),
        staged(kIntegers<Word> ? scratch.take<float>(kLanes * 2 * words) : nullptr),
        margins(kIntegers<Word> ? scratch.take<float>(2 * words) : nullptr) {}

  Word* row(Index i) const { return data + i * stride; }
  auto matrix() const { return by_rows(data, stride); }

  // Row i of x starts at address(i). Zeros follow, up to a multiple of kLanes rows.
  template <class Address>
  FAC_INLINE void load(const Tensor& x, Index heads, Index count, Address address) {
    largest_step = 0;
    if constexpr (kIntegers<Word>) std::fill_n(margins, 2 * words, 0.0f);
    for (Index first = 0; first < count; first += kLanes) {
      const Index end = std::min(first + kLanes, count);
      Word* rows[kLanes];
      for (Index i = first; i < end; ++i) {
        prefetch_after(x, heads, i, count, address);
        rows[i - first] = row(i);
        if constexpr (kIntegers<Word>) {
          store(staged + (i - first + 1) * 2 * words - kLanes, Floats{});
          load_row(x, address(i), channels, staged + (i - first) * 2 * words);
        } else if constexpr (kPerWord<Word> == 2) {
          load_pairs(x, address(i), channels, row(i));
        } else {
          load_row(x, address(i), channels, row(i));
        }
      }
      if constexpr (kIntegers<Word>) {
        const Floats found = round_rows({staged, end - first, 2 * words}, true, rows, margins);
        store(steps + first, found);
        largest_step = std::max(largest_step, fold(found, kMaximum));
      }
    }
    std::memset(row(count), 0, (round_up(count, kLanes) - count) * stride * sizeof(Word));
    if constexpr (kIntegers<Word>) std::fill(steps + count, steps + round_up(count, 2 * kLanes), 0.0f);
  }

  // The listed rows: in place if they are consecutive, or else copied to `spare`.
  Tokens select(const BackwardBlock& block, const Tokens& spare) const {
    const int32_t* rows = block.rows;
    if (std::equal(rows + 1, rows + block.count, rows, [](int32_t a, int32_t b) { return a == b + 1; })) {
      Tokens part = *this;
      part.data = row(rows[0]);
      if constexpr (kIntegers<Word>) part.steps += rows[0];
      return part;
    }
    for (Index i = 0; i < block.count; ++i) {
      std::memcpy(spare.row(i), row(rows[i]), words * sizeof(Word));
      if constexpr (kIntegers<Word>) spare.steps[i] = steps[rows[i]];
    }
    return spare;
  }

  // As the right operand of a sum over the rows. A pair then holds one channel of two rows, and goes to `paired`.
  auto by_channel(Index count, Word* paired) const {
    if constexpr (kPerWord<Word> == 1) {
      return matrix();
    } else {
      const Index columns = round_up(channels, kLanes), paired_stride = odd_lines(columns);
      for (Index i = 0; i < count; i += 2) {
        const Word *even = row(i), *odd = row(i + 1);
        Word* out = paired + i / 2 * paired_stride;
        for (std::size_t c = 0; c < std::size_t(columns); c += kLanes) {
          const Words high = i + 1 < count ? widen(read<Halves>(odd + c / 2)) << 16 : Words{};
          store(out + c, widen(read<Halves>(even + c / 2)) | high);
        }
      }
      return by_rows(paired, paired_stride);
    }
  }

  // After by_channel: the length in steps up to which a line can be multiplied by those rows.
  float most_length(Index count, Matrix<Word, Index, Fixed<1>> paired) const {
    Floats longest{};
    for (Index c = 0; c < channels; c += kLanes) {
      Floats squares{};
      for (Index i = 0; i < ceil_div(count, 2); ++i) {
        const Packed<Word> pairs = FAC_ISA::load(paired.at(i, c));
        squares += to_floats(multiply_pairs(pairs, pairs));
      }
      longest = maximum(squares, longest);
    }
    return std::min(kMostElement, kMostLength * kMostLength / std::sqrt(fold(longest, kMaximum) + 1));
  }

  // Infinite steps stand for values that are not finite. Tiny ones would underflow when they are multiplied.
  bool well_rounded() const {
    Floats least{};
    for (Index c = 0; c < 2 * words; c += kLanes) least = minimum(FAC_ISA::load(margins + c), least);
    return largest_step > 0x1p-40f && largest_step < 0x1p5f && fold(least, kMinimum) >= 0;
  }

  Index channels, words, stride;
  Word* data;
  float *steps, *staged, *margins, largest_step = 0;
};

constexpr int zipped_halves(int lane) { return lane / 2 + lane % 2 * kLanes; }

// Along one side of a block's lines: the step with which each row or column is rounded, and its sum of squares.
struct Sizes {
  alignas(64) float steps[kBackwardKeys], squares[kBackwardKeys];
};

// A row's steps are for a sum over the keys, and a column's for a sum over the rows.
struct LineSizes {
  Sizes rows, columns;

  // Each `most` is the length that a line may have in the sum over those tokens.
  template <bool OverKeys>
  void measure(float* lines, Index count, Range range, const float* row_steps, float most_for_rows,
               const float* key_steps, float most_for_keys) {
    constexpr int kHeld = 4;
    const auto length = [](Floats squares) FAC_LAMBDA { return square_root(squares + 0x1p-116f); };
    std::fill(lines + count * kBackwardLine, lines + round_up(count, kHeld) * kBackwardLine, 0.0f);
    columns = {};
    Floats row_scaled[kBackwardRows], row_squares[kBackwardRows];
    for (Index first = 0; first < round_up(count, kLanes); first += kHeld) {
      Floats scaled[kHeld] = {}, squares[kHeld] = {};
      for (Index j = range.first; first < count && j < range.end; j += kLanes) {
        Floats column_scaled = load(columns.steps + j), column_squares = load(columns.squares + j);
        FAC_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          const Floats x = load(lines + (first + i) * kBackwardLine + j);
          const Floats a = x * row_steps[std::min(first + i, count - 1)], b = x * load(key_steps + j);
          column_scaled += a * a, squares[i] += x * x;
          if (OverKeys) scaled[i] += b * b, column_squares += x * x;
        }
        store(columns.steps + j, column_scaled), store(columns.squares + j, column_squares);
      }
      FAC_UNROLL
      for (int i = 0; i < kHeld; ++i) row_scaled[first + i] = scaled[i], row_squares[first + i] = squares[i];
    }
    for (Index i = 0; i < count; i += kLanes) {
      if (OverKeys) store(rows.steps + i, length(fold_each(row_scaled + i, kAdd)) / most_for_keys);
      store(rows.squares + i, fold_each(row_squares + i, kAdd));
    }
    for (Index j = range.first; j < range.end; j += kLanes) {
      store(columns.steps + j, length(load(columns.steps + j)) / most_for_rows);
    }
  }
};

// For a sum over `tokens` that gives `results`: whether the rounding of the lines is lost in that of each channel. It
// is not where a few tokens, such as sinks, set the steps, and are small in a channel in which the others are not.
template <class Word>
bool keeps_channels(const Tokens<Word>& tokens, Range summed, const Sizes& along, Range results, const Sizes& across) {
  Floats largest{}, noise{}, least{};
  for (Index i = results.first; i < results.end; i += kLanes) largest = maximum(load(across.steps + i), largest);
  const float unit = 1 / fold(largest, kMaximum);
  for (Index i = results.first; i < results.end; i += kLanes) {
    const Floats step = load(across.steps + i) * unit;
    noise += step * step * (1 / 12.0f);
  }
  if (!(sum_of(noise) < kInfinity)) return false;
  alignas(64) float margins[kBackwardKeys];  // of each token, for each square of its values
  for (Index n = round_down(summed.first, kLanes); n < summed.end; n += kLanes) {
    const Floats size = square_root(load(along.squares + n)) * load(tokens.steps + n) * (unit * kAllowedError);
    store(margins + n, size * size - sum_of(noise));
    least = lane_numbers() < int32_t(summed.end - n) ? minimum(load(margins + n), least) : least;
  }
  if (fold(least, kMinimum) >= 0) return true;
  for (Index c = 0; c < tokens.words; c += kLanes) {
    Floats even{}, odd{};
    for (Index n = summed.first; n < summed.end; ++n) {
      const Words pairs = load(tokens.row(n) + c).bits;
      const Floats low = to_floats(Ints(pairs << 16) >> 16), high = to_floats(Ints(pairs) >> 16);
      even += low * low * margins[n], odd += high * high * margins[n];
    }
    if (fold(minimum(even, odd), kMinimum) < 0) return false;
  }
  return true;
}

// Lines as the left operand of a sum over their rows: a pair holds one column of two rows.
template <class Word>
void pair_rows(float* lines, Index count, Range columns, const float* row_steps, const float* steps, Word* out) {
  for (Index j = columns.first; j < columns.end; j += kLanes) {
    const auto value = [&](Index i) FAC_LAMBDA { return load(lines + i * kBackwardLine + j); };
    if (count % 2) store(lines + count * kBackwardLine + j, Floats{});
    if constexpr (kIntegers<Word>) {
      const auto scaled = [&](Index i) FAC_LAMBDA { return value(i) * row_steps[std::min(i, count - 1)]; };
      const Floats inverse = 1 / load(steps + j);
      for (Index i = 0; i < count; i += 2) {
        const Floats low = scaled(i) * inverse + kRounder, high = scaled(i + 1) * inverse + kRounder;
        store(out + i / 2 * kBackwardLine + j, (Words(low) & 0xffff) | Words(high) << 16);
      }
    } else {
      for (Index i = 0; i < count; i += 2) {
        const Shorts both = Shorts(to_pairs<Word>(value(i), value(i + 1)).bits);
        store(out + i / 2 * kBackwardLine + j, shuffle<zipped_halves>(both, both));
      }
    }
  }
}

// Lines as the left operand of a sum over their columns, in place: a pair holds two columns of one row.
template <class Word>
void pair_columns(float* lines, Index count, Range columns, const float* column_steps, const float* steps) {
  for (Index i = 0; i < count; ++i) {
    float* const line = lines + i * kBackwardLine;
    const auto value = [&, inverse = kIntegers<Word> ? 1 / steps[i] : 1](Index j) FAC_LAMBDA {
      return kIntegers<Word> ? load(line + j) * load(column_steps + j) * inverse : load(line + j);
    };
    for (std::size_t j = columns.first; j < std::size_t(columns.end); j += 2 * kLanes) {
      store(line + j / 2, to_pairs<Word>(value(j), value(j + kLanes)));
    }
  }
}

template <class Word>
class ProductsIn final : public BackwardProducts {
 public:
  static BackwardProducts* make(const Problem& problem, const Sequence& sequence, Index rows, Scratch& scratch) {
    if (kIntegers<Word> && std::min(rows, sequence.seqlen_k) < kLeastRounded) {
      return FAC_ROOT::float_products()(problem, sequence, rows, scratch);
    }
    return new (scratch.take<ProductsIn>(1)) ProductsIn(problem, rows, scratch);
  }

  void load_rows(const Sequence& sequence, Index head_k, Range queries) override {
    chunk_ = {&sequence, head_k, queries, false};
    const uint32_t group = problem_.group();
    for (Side* side : {&keys_, &values_}) {
      const Tensor& x = side == &keys_ ? problem_.q : problem_.dout;
      const char* first = x.at(sequence.q_row, sequence.q_start + queries.first, head_k * group);
      side->rows.load(x, group, queries.size() * group,
                      [&](uint32_t i) FAC_LAMBDA { return first + i / group * x.stride[1] + i % group * x.stride[2]; });
    }
  }

  void load_keys(const Slot* slots, Index count, float softmax_scale) override {
    tile_ = {slots, count, softmax_scale, false};
    for (Side* side : {&keys_, &values_}) {
      const Tensor& x = side == &keys_ ? problem_.k : problem_.v;
      Tokens<Word>& tile = side->tile;
      tile.load(x, 1, count, [&](Index n) FAC_LAMBDA { return x.at(slots[n].row, slots[n].token, chunk_.head_k); });
      if constexpr (kIntegers<Word>) {
        const float score_step = keys_.rows.largest_step * keys_.tile.largest_step * std::abs(softmax_scale);
        rounds_ = score_step < kMostScoreStep && tile.well_rounded() && side->rows.well_rounded();
        if (!rounds_) return;
      }
      for (Index n = 0; n < count; n += kLanes) side->transposed.set_columns(n, tile.row(n), tile.stride);
    }
    k_by_channel_ = keys_.tile.by_channel(count, paired_keys_);
    if constexpr (kIntegers<Word>) most_for_keys_ = keys_.tile.most_length(count, k_by_channel_);
  }

  void select_rows(const BackwardBlock& block) override {
    for (Side* side : {&keys_, &values_}) side->block = side->rows.select(block, side->spare);
  }

  void multiply_tokens(const BackwardBlock& block) override {
    if (kIntegers<Word> && !rounds_) return exact().multiply_tokens(block);
    select_rows(block);
    multiply_tokens(block, keys_, block.weights);
    multiply_tokens(block, values_, block.dscores);
  }

  void add_gradients(const BackwardBlock& block, SumRows dq, SumRows dk, SumRows dv) override {
    if (kIntegers<Word> && !rounds_) return exact().add_gradients(block, dq, dk, dv);
    for (Side* side : {&keys_, &values_}) side->by_channel = side->block.by_channel(block.count, side->paired);
    if constexpr (kIntegers<Word>) {
      if (!can_round_lines(block)) {
        exact().select_rows(block);
        return exact().add_gradients(block, dq, dk, dv);
      }
    }
    add_to_tile(block, values_, block.weights, dv);
    add_to_tile(block, keys_, block.dscores, dk);
    const float* const steps = keys_.lines.rows.steps;
    if constexpr (kPerWord<Word> == 2) {
      pair_columns<Word>(block.dscores, block.count, widened(block.columns, 2 * kLanes), keys_.tile.steps, steps);
    }
    float* sums[kBackwardRows];
    for (Index i = 0; i < block.count; ++i) sums[i] = dq[block.rows[i]];
    const Index first = block.columns.first / kPerWord<Word>, end = ceil_div(block.columns.end, kPerWord<Word>);
    const Word* lines = reinterpret_cast<const Word*>(block.dscores);
    multiply(block.count, {0, round_up(keys_.tile.channels, kLanes)}, end - first,
             by_rows(lines + first, Fixed<kBackwardLine>()), k_by_channel_.from(first, 0),
             [&sums, steps](Index i, Index c, Sums<Word> sum) FAC_LAMBDA { add(sums[i] + c, sum, steps[i]); });
  }

 private:
  // With fewer rows or keys, rounding them costs more than it saves.
  static constexpr Index kLeastRounded = 64;

  // q with k, or dout with v.
  struct Side {
    Side(Index channels, Index most_rows, Scratch& scratch)
        : rows(channels, most_rows, scratch),
          spare(channels, kBackwardRows, scratch),
          block(spare),
          tile(channels, kBackwardKeys, scratch),
          transposed{scratch.take<Word>(Panels<Word>::words(tile.words, kBackwardKeys)), tile.words},
          paired(kPerWord<Word> == 2 ? scratch.take<Word>(kBackwardRows / 2 * odd_lines(channels)) : nullptr) {}

    Tokens<Word> rows, spare, block, tile;
    Panels<Word> transposed;  // the tile, as [channel][key]
    Word* paired;
    Matrix<Word, Index, Fixed<1>> by_channel = {};  // the block
    LineSizes lines = {};                           // of dscores, or of the weights
  };

  ProductsIn(const Problem& problem, Index rows, Scratch& scratch)
      : problem_(problem),
        most_rows_(rows),
        scratch_(scratch),
        keys_(problem.head_dim(), rows, scratch),
        values_(problem.head_dim_v(), rows, scratch) {
    if constexpr (kPerWord<Word> == 2) {
      paired_keys_ = scratch.take<Word>(kBackwardKeys / 2 * odd_lines(problem.head_dim()));
      paired_lines_ = scratch.take<Word>(kBackwardRows / 2 * kBackwardLine);
    }
  }

  // The products in fp32, with the current chunk and tile.
  BackwardProducts& exact() {
    if (!exact_) exact_ = FAC_ROOT::float_products()(problem_, *chunk_.sequence, most_rows_, scratch_);
    if (!std::exchange(chunk_.exact, true)) exact_->load_rows(*chunk_.sequence, chunk_.head_k, chunk_.queries);
    if (!std::exchange(tile_.exact, true)) exact_->load_keys(tile_.slots, tile_.count, tile_.softmax_scale);
    return *exact_;
  }

  bool can_round_lines(const BackwardBlock& block) {
    const Range rows{0, block.count}, columns = widened(block.columns, kLanes);
    const auto over_rows = [&](Side& side, float* lines, auto over_keys) {
      side.lines.template measure<over_keys()>(lines, block.count, columns, side.block.steps,
                                               side.block.most_length(block.count, side.by_channel), side.tile.steps,
                                               most_for_keys_);
      return keeps_channels(side.block, rows, side.lines.rows, columns, side.lines.columns);
    };
    return over_rows(keys_, block.dscores, std::true_type()) && over_rows(values_, block.weights, std::false_type()) &&
           keeps_channels(keys_.tile, block.columns, keys_.lines.columns, rows, keys_.lines.rows);
  }

  static FAC_INLINE void add(float* total, Floats sum, float) { store(total, load(total) + sum); }
  static FAC_INLINE void add(float* total, Ints sum, float step) { store(total, load(total) + to_floats(sum) * step); }

  static void multiply_tokens(const BackwardBlock& block, const Side& side, float* lines) {
    multiply(block.count, widened(block.columns, kLanes), ceil_div(side.tile.channels, kPerWord<Word>),
             side.block.matrix(), side.transposed,
             [lines, row_steps = side.block.steps, key_steps = side.tile.steps](Index i, Index n, Sums<Word> sum)
                 FAC_LAMBDA {
                   if constexpr (kIntegers<Word>) {
                     store(lines + i * kBackwardLine + n, to_floats(sum) * load(key_steps + n) * row_steps[i]);
                   } else {
                     store(lines + i * kBackwardLine + n, sum);
                   }
                 });
  }

  // sums[n] += lines[i][n] * rows[i], over i
  void add_to_tile(const BackwardBlock& block, const Side& side, float* lines, SumRows sums) {
    const Tokens<Word>& rows = side.block;
    const float* const steps = side.lines.columns.steps;
    const Index first = block.columns.first;
    const Word* left = reinterpret_cast<const Word*>(lines);
    if constexpr (kPerWord<Word> == 2) {
      pair_rows(lines, block.count, widened(block.columns, kLanes), rows.steps, steps, paired_lines_);
      left = paired_lines_;
    }
    multiply(block.columns.size(), {0, round_up(rows.channels, kLanes)}, ceil_div(block.count, kPerWord<Word>),
             by_columns(left + first, Fixed<kBackwardLine>()), side.by_channel,
             [sums = SumRows{sums[first], sums.stride}, steps = steps + first](Index n, Index c, Sums<Word> sum)
                 FAC_LAMBDA { add(sums[n] + c, sum, steps[n]); });
  }

  const Problem& problem_;
  const Index most_rows_;
  Scratch& scratch_;
  struct {
    const Sequence* sequence;
    Index head_k;
    Range queries;
    bool exact;  // whether exact_ has it
  } chunk_ = {};
  struct {
    const Slot* slots;
    Index count;
    float softmax_scale;
    bool exact;
  } tile_ = {};
  bool rounds_ = true;  // this tile
  float most_for_keys_ = 0;
  BackwardProducts* exact_ = nullptr;
  Side keys_, values_;
  Matrix<Word, Index, Fixed<1>> k_by_channel_{};
  Word *paired_keys_ = nullptr, *paired_lines_ = nullptr;
};

// Null unless this build has a reason to compile these products.
template <class Word>
constexpr MakeProducts maker() {
  if constexpr (kBrings<Word> && (kFast<Word> || std::is_same_v<Word, float>)) return ProductsIn<Word>::make;
  return nullptr;
}

}  // namespace

MakeProducts float_products() { return maker<float>(); }

void backward(const Problem& problem, int threads) {
  MakeProducts narrow = nullptr;
  if (problem.q.dtype == Dtype::bfloat16 && problem.dout.dtype == Dtype::bfloat16) narrow = maker<Bf16Pair>();
  if (!narrow && problem.precision <= kBFloat16Precision) narrow = maker<Int16Pair>();
  if (!narrow && !kBrings<float>) return FAC_BASE::backward(problem, threads);
  FAC_ROOT::run_backward(problem, threads, narrow ? narrow : float_products());
}

}  // namespace fac::FAC_ISA
