// The products in fp32, in pairs of bf16, and in pairs of int16.
//
// In int16, a row of q, k, v or dout is integers times a step of its own. Where a product sums over such rows, their
// steps move into the other operand, whose magnitudes are then scaled to add up to 2^15. So no sum can overflow.
#include "attention/backward/products.h"

#include <new>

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
        steps(kIntegers<Word> ? scratch.take<float>(round_up(rows, 2 * kLanes)) : nullptr),
        staged(kIntegers<Word> ? scratch.take<float>(kLanes * 2 * words) : nullptr) {}

  Word* row(Index i) const { return data + i * stride; }
  auto matrix() const { return by_rows(data, stride); }

  // Row i of x starts at address(i). Zeros follow, up to a multiple of kLanes rows.
  template <class Address>
  FAC_INLINE void load(const Tensor& x, Index heads, Index count, Address address) {
    largest_step = 0;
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
        const Floats found = round_rows({staged, end - first, 2 * words}, true, rows);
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

  // Infinite steps stand for values that are not finite. Tiny ones would underflow when they are multiplied.
  bool in_range() const { return largest_step > 0x1p-50f && largest_step < 0x1p10f; }

  Index channels, words, stride;
  Word* data;
  float *steps, *staged, largest_step = 0;
};

constexpr int zipped_halves(int lane) { return lane / 2 + lane % 2 * kLanes; }

// The step for int16 values whose magnitudes, before rounding, add up to `total`.
template <class Value>
FAC_INLINE Value step_for(Value total) {
  return total * (1 / 32700.0f) + 0x1p-120f;
}

// Lines as the left operand of a sum over their rows: a pair holds one column of two rows.
template <class Word>
void pair_rows(float* lines, Index count, Range columns, const float* row_steps, Word* out, float* steps) {
  for (Index j = columns.first; j < columns.end; j += kLanes) {
    const auto value = [&](Index i) FAC_LAMBDA { return load(lines + i * kBackwardLine + j); };
    if (count % 2) store(lines + count * kBackwardLine + j, Floats{});
    if constexpr (kIntegers<Word>) {
      const auto scaled = [&](Index i) FAC_LAMBDA { return value(i) * row_steps[std::min(i, count - 1)]; };
      Floats even{}, odd{};
      for (Index i = 0; i < count; i += 2) even += magnitude_of(scaled(i)), odd += magnitude_of(scaled(i + 1));
      const Floats step = step_for(even + odd), inverse = 1 / step;
      store(steps + j, step);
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
void pair_columns(float* lines, Index count, Range columns, const float* column_steps, float* steps) {
  for (Index first = 0; first < count; first += kLanes) {
    const Index rows = std::min<Index>(kLanes, count - first);
    const auto value = [&](Index i, Index j) FAC_LAMBDA {
      const Floats x = load(lines + (first + i) * kBackwardLine + j);
      return kIntegers<Word> ? x * load(column_steps + j) : x;
    };
    Floats inverses{};
    if constexpr (kIntegers<Word>) {
      Floats totals[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        Floats total{};
        for (Index j = columns.first; i < rows && j < columns.end; j += 2 * kLanes) {
          total += magnitude_of(value(i, j)) + magnitude_of(value(i, j + kLanes));
        }
        totals[i] = total;
      }
      const Floats found = step_for(fold_each(totals, kAdd));
      store(steps + first, found);
      inverses = 1 / found;
    }
    for (Index i = 0; i < rows; ++i) {
      const float inverse = kIntegers<Word> ? inverses[i] : 1;
      for (std::size_t j = columns.first; j < std::size_t(columns.end); j += 2 * kLanes) {
        store(lines + (first + i) * kBackwardLine + j / 2,
              to_pairs<Word>(value(i, j) * inverse, value(i, j + kLanes) * inverse));
      }
    }
  }
}

template <class Word>
class ProductsIn final : public BackwardProducts {
 public:
  static BackwardProducts* make(const Problem& problem, const Sequence& sequence, Index rows, Scratch& scratch) {
    if (kIntegers<Word> && std::min(rows, sequence.seqlen_k) < kLeastRounded) return nullptr;
    return new (scratch.take<ProductsIn>(1)) ProductsIn(problem, rows, scratch);
  }

  void load_rows(const Sequence& sequence, Index head_k, Range queries) override {
    head_k_ = head_k;
    const uint32_t group = problem_.group();
    for (Side* side : {&keys_, &values_}) {
      const Tensor& x = side == &keys_ ? problem_.q : problem_.dout;
      const char* first = x.at(sequence.q_row, sequence.q_start + queries.first, head_k * group);
      side->rows.load(x, group, queries.size() * group,
                      [&](uint32_t i) FAC_LAMBDA { return first + i / group * x.stride[1] + i % group * x.stride[2]; });
    }
  }

  bool load_keys(const Slot* slots, Index count, float scale) override {
    for (Side* side : {&keys_, &values_}) {
      const Tensor& x = side == &keys_ ? problem_.k : problem_.v;
      Tokens<Word>& tile = side->tile;
      tile.load(x, 1, count, [&](Index n) FAC_LAMBDA { return x.at(slots[n].row, slots[n].token, head_k_); });
      if (kIntegers<Word> && !(tile.in_range() && side->rows.in_range())) return false;
      for (Index n = 0; n < count; n += kLanes) side->transposed.set_columns(n, tile.row(n), tile.stride);
    }
    k_by_channel_ = keys_.tile.by_channel(count, paired_keys_);
    return !kIntegers<Word> || keys_.rows.largest_step * keys_.tile.largest_step * std::abs(scale) < kMostScoreStep;
  }

  void multiply_tokens(const BackwardBlock& block) override {
    multiply_tokens(block, keys_, block.weights);
    multiply_tokens(block, values_, block.dscores);
  }

  void add_gradients(const BackwardBlock& block, SumRows dq, SumRows dk, SumRows dv) override {
    add_to_tile(block, values_.block, block.weights, dv);
    add_to_tile(block, keys_.block, block.dscores, dk);
    if constexpr (kPerWord<Word> == 2) {
      pair_columns<Word>(block.dscores, block.count, widened(block.columns, 2 * kLanes), keys_.tile.steps, steps_);
    }
    float* sums[kBackwardRows];
    for (Index i = 0; i < block.count; ++i) sums[i] = dq[block.rows[i]];
    const Index first = block.columns.first / kPerWord<Word>, end = ceil_div(block.columns.end, kPerWord<Word>);
    const Word* lines = reinterpret_cast<const Word*>(block.dscores);
    multiply(block.count, {0, round_up(keys_.tile.channels, kLanes)}, end - first,
             by_rows(lines + first, Fixed<kBackwardLine>()), k_by_channel_.from(first, 0),
             [&sums, steps = steps_](Index i, Index c, Sums<Word> sum) FAC_LAMBDA { add(sums[i] + c, sum, steps[i]); });
  }

 private:
  // With fewer rows or keys, rounding them costs more than it saves.
  static constexpr Index kLeastRounded = 64;

  // The limit on the steps of a query and a key, times the softmax scale. Below it, a score's error is at most like the
  // rounding of a bf16 weight. Trained models seldom reach it.
  static constexpr float kMostScoreStep = 0x1p-21f;

  // q with k, or dout with v.
  struct Side {
    Side(Index channels, Index most_rows, Scratch& scratch)
        : rows(channels, most_rows, scratch),
          spare(channels, kBackwardRows, scratch),
          block(spare),
          tile(channels, kBackwardKeys, scratch),
          transposed{scratch.take<Word>(Panels<Word>::words(tile.words, kBackwardKeys)), tile.words} {}

    Tokens<Word> rows, spare, block, tile;
    Panels<Word> transposed;  // the tile, as [channel][key]
  };

  ProductsIn(const Problem& problem, Index rows, Scratch& scratch)
      : problem_(problem), keys_(problem.head_dim(), rows, scratch), values_(problem.head_dim_v(), rows, scratch) {
    if constexpr (kPerWord<Word> == 2) {
      const Index stride = odd_lines(std::max(problem.head_dim(), problem.head_dim_v()));
      paired_keys_ = scratch.take<Word>(kBackwardKeys / 2 * stride);
      paired_rows_ = scratch.take<Word>(kBackwardRows / 2 * stride);
      paired_lines_ = scratch.take<Word>(kBackwardRows / 2 * kBackwardLine);
    }
  }

  static FAC_INLINE void add(float* total, Floats sum, float) { store(total, load(total) + sum); }
  static FAC_INLINE void add(float* total, Ints sum, float step) { store(total, load(total) + to_floats(sum) * step); }

  static void multiply_tokens(const BackwardBlock& block, Side& side, float* lines) {
    side.block = side.rows.select(block, side.spare);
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
  void add_to_tile(const BackwardBlock& block, const Tokens<Word>& rows, float* lines, SumRows sums) {
    const Index first = block.columns.first;
    const Word* left = reinterpret_cast<const Word*>(lines);
    if constexpr (kPerWord<Word> == 2) {
      pair_rows(lines, block.count, widened(block.columns, kLanes), rows.steps, paired_lines_, steps_);
      left = paired_lines_;
    }
    multiply(block.columns.size(), {0, round_up(rows.channels, kLanes)}, ceil_div(block.count, kPerWord<Word>),
             by_columns(left + first, Fixed<kBackwardLine>()), rows.by_channel(block.count, paired_rows_),
             [sums = SumRows{sums[first], sums.stride}, steps = steps_ + first](Index n, Index c, Sums<Word> sum)
                 FAC_LAMBDA { add(sums[n] + c, sum, steps[n]); });
  }

  const Problem& problem_;
  Index head_k_ = 0;
  Side keys_, values_;
  Matrix<Word, Index, Fixed<1>> k_by_channel_{};
  Word *paired_keys_ = nullptr, *paired_rows_ = nullptr, *paired_lines_ = nullptr;
  float steps_[kBackwardKeys] = {};  // of the left operand's rows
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
  FAC_ROOT::run_backward(problem, threads, narrow);
}

}  // namespace fac::FAC_ISA
