// The two products, on a tile of keys and values copied into the order in which `multiply` reads them.
// Word is float, or Bf16Pair if the tensors are bf16.
#pragma once

#include "attention/prefill/reader.h"
#include "attention/prefill/softmax.h"

namespace fac::FAC_ISA {

template <class Word>
class PackedKeys {
 public:
  PackedKeys(const Reader& reader, Index tile_keys, Scratch& scratch)
      : reader_(reader),
        depth_(round_up(reader.depth<Word>(), Engine<Word>::kDepthStep)),
        words_(round_up(depth_, kLanes)),
        stride_(spread_stride(words_)),
        keys_{scratch.take<Word>(Panels<Word>::words(words_, tile_keys)), words_},
        staged_(scratch.take<Word>(kRowsPerBlock * stride_)) {}

  Index query_words() const { return words_; }

  void load_queries(PrefillRow* const* rows, Index count) const {
    Word* out[kRowsPerBlock];
    for (Index i = 0; i < count; ++i) out[i] = static_cast<Word*>(rows[i]->q);
    reader_.read_queries(rows, count, out);
  }

  void pack() const {
    reader_.for_each_group([&](Range part) {
      reader_.read_keys(part, staged_, stride_);
      keys_.set_columns(part.first, staged_, stride_);
    });
  }

  // Fills the block's lines with the products of its queries and the keys.
  void multiply_into(RowBlock& block) const {
    float* lines[kRowsPerBlock];
    for (Index i = 0; i < block.count; ++i) lines[i] = block.line(i);
    const auto query = [&](Index i) FAC_LAMBDA { return static_cast<const Word*>(block.rows[i]->q); };
    // Rows that started together usually lie evenly apart, and then need no staging.
    const Index spacing = query(block.count > 1) - query(0);
    bool in_place = Engine<Word>::kRowStep == 1;
    for (Index i = 2; i < block.count; ++i) in_place &= query(i) == query(i - 1) + spacing;
    for (Index i = 0; !in_place && i < block.count; ++i) copy_words(query(i), words_, staged_ + i * stride_);
    multiply_queries(block, block.count, in_place ? by_rows(query(0), spacing) : by_rows(staged_, stride_), lines);
  }

  // The same for some of the rows, whose queries are read anew.
  void multiply_into(RowBlock& block, const RowSubset& subset) const {
    PrefillRow* rows[kRowsPerBlock];
    Word* queries[kRowsPerBlock];
    float* lines[kRowsPerBlock];
    for (Index i = 0; i < subset.count; ++i) {
      rows[i] = block.rows[subset[i]];
      queries[i] = staged_ + i * stride_;
      lines[i] = block.line(subset[i]);
    }
    reader_.read_queries(rows, subset.count, queries);
    multiply_queries(block, subset.count, by_rows(staged_, stride_), lines);
  }

 private:
  void multiply_queries(RowBlock& block, Index count, Matrix<Word, Index, Fixed<1>> queries,
                        float* const* lines) const {
    multiply_panels(
        count, widened(block.columns, kLanes), depth_, queries, keys_,
        [lines](Index i, Index j, const auto& sums) FAC_LAMBDA {
          store_products<sizeof sums / sizeof *sums>(lines[i], j, [&](int n) FAC_LAMBDA { return sums[n]; });
        },
        block.prefetching());
  }

  const Reader& reader_;
  const Index depth_, words_, stride_;
  const Panels<Word> keys_;  // [channel][key]
  Word* const staged_;       // some keys, or a block's queries
};

// The words of a line that hold the block's weights.
template <class Word>
FAC_INLINE Range weighted_words(const RowBlock& block) {
  const Range columns = widened(block.columns, kPerWord<Word> * Engine<Word>::kDepthStep);
  return {columns.first / kPerWord<Word>, columns.end / kPerWord<Word>};
}

template <class Word>
class PackedValues {
 public:
  PackedValues(const Reader& reader, Index tile_keys, Scratch& scratch)
      : reader_(reader),
        floats_(reader.value_floats()),
        stride_(spread_stride(floats_)),
        values_(scratch.take<Word>(tile_keys / kPerWord<Word> * stride_)),
        staged_(kPerWord<Word> == 2 ? scratch.take<Word>(kLanes * round_up(floats_ / 2, kLanes)) : nullptr) {}

  void pack() const {
    const Index count = reader_.count();
    if constexpr (kPerWord<Word> == 1) {
      reader_.read_values({0, count}, values_, stride_);
    } else {
      reader_.for_each_group([&, floats = floats_](Range part) {
        const Index words = round_up(floats / 2, kLanes);
        reader_.read_values(part, staged_, words);
        if (part.size() % 2) std::fill_n(staged_ + part.size() * words, words, Word());
        for (Index n = 0; n < part.size(); n += 2) {
          // A word pairs one channel of two keys.
          const Word *first = staged_ + n * words, *second = first + words;
          Word* pairs = values_ + (part.first + n) / 2 * stride_;
          for (std::size_t c = 0; c < std::size_t(floats); c += kLanes)
            store(pairs + c, widen(read<Halves>(first + c / 2)) | widen(read<Halves>(second + c / 2)) << 16);
        }
      });
      const Index filled = ceil_div(count, 2);
      std::fill(values_ + filled * stride_, values_ + round_up(filled, Engine<Word>::kDepthStep) * stride_, Word());
    }
  }

  // Rescales the rows' outputs, and adds the values times the block's weights.
  void add_to_outputs(RowBlock& block) const {
    float* outs[kRowsPerBlock];
    for (Index i = 0; i < block.count; ++i) outs[i] = block.rows[i]->out;
    multiply_lines(block, block.count, outs, block.rescale);
  }

  // The same for some of the rows. It overwrites the others' weights.
  void add_to_outputs(RowBlock& block, const RowSubset& subset) const {
    float *outs[kRowsPerBlock], rescale[kRowsPerBlock];
    const Range columns = weighted_columns<Word>(block);
    for (Index i = 0; i < subset.count; ++i) {
      outs[i] = block.rows[subset[i]]->out;
      rescale[i] = block.rescale[subset[i]];
      if (subset[i] != i)
        copy_words(block.line(subset[i]) + columns.first, columns.size(), block.line(i) + columns.first);
    }
    multiply_lines(block, subset.count, outs, rescale);
  }

 private:
  void multiply_lines(RowBlock& block, Index count, float* const* outs, const float* rescale) const {
    const Range words = weighted_words<Word>(block);
    multiply(
        count, {0, floats_}, words.size(), by_rows(reinterpret_cast<Word*>(block.lines) + words.first, Fixed<kLine>()),
        by_rows(values_ + words.first * stride_, stride_),
        [outs, rescale](Index i, Index j, Floats sum)
            FAC_LAMBDA { store(outs[i] + j, load(outs[i] + j) * rescale[i] + sum); },
        block.prefetching());
  }

  const Reader& reader_;
  const Index floats_, stride_;
  Word* const values_;  // [key][channel]
  Word* const staged_;
};

}  // namespace fac::FAC_ISA
