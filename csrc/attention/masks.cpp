#include "attention/masks.h"

#include <utility>

#include "runtime/threads.h"

namespace fac {
namespace {

constexpr Index kQueriesPerTask = 64, kLeastParallelEntries = 1 << 17;

// The size of a type, and the bits of its exponent, repeated to fill a word. Those of fp8 include its fraction.
struct Bits {
  Index bytes;
  uint64_t exponent;

  uint64_t lowest_of_exponent() const { return exponent & ~(exponent << 1); }
  uint64_t sign() const { return exponent + lowest_of_exponent(); }
};

Bits bits_of(Dtype dtype) {
  if (dtype == Dtype::float64) return {8, 0x7ff0000000000000};
  if (dtype == Dtype::float32) return {4, 0x7f8000007f800000};
  if (dtype == Dtype::bfloat16) return {2, 0x7f807f807f807f80};
  if (dtype == Dtype::float16) return {2, 0x7c007c007c007c00};
  return {1, dtype == Dtype::uint8 ? 0x7f7f7f7f7f7f7f7fu : 0};
}

// Calls body(zero), where zero is an unsigned integer of that size.
template <class Body>
FAC_INLINE auto with_size(Index bytes, Body body) {
  return bytes == 1   ? body(uint8_t())
         : bytes == 2 ? body(uint16_t())
         : bytes == 4 ? body(uint32_t())
                      : body(uint64_t());
}

FAC_INLINE bool matches(const char* entry, Index bytes, uint64_t pattern) {
  return with_size(bytes, [&](auto zero) { return read<decltype(zero)>(entry) == decltype(zero)(pattern); });
}

template <int Words>
FAC_INLINE bool all_match(const char* entries, uint64_t pattern) {
  uint64_t differences = 0;
  _Pragma("GCC unroll 8") for (int i = 0; i < Words; ++i) differences |= read<uint64_t>(entries + 8 * i) ^ pattern;
  return !differences;
}

// And stays so when it is multiplied by 2^headroom.
bool is_finite(const Tensor& x, const char* row, int headroom) {
  const Bits bits = bits_of(x.dtype);
  if (!x || !bits.exponent) return true;
  // An exponent that is all ones carries into the sign.
  uint64_t carries = 0;
  const uint64_t step = (1 + headroom) * bits.lowest_of_exponent();
  const auto add = [&](uint64_t word) { return carries |= (word & bits.exponent) + step; };
  const Index per_word = 8 / bits.bytes;
  Index c = 0;
  for (; x.stride[3] == bits.bytes && c + per_word <= x.shape[3]; c += per_word)
    add(read<uint64_t>(row + c * bits.bytes));
  for (; c < x.shape[3]; ++c)
    with_size(bits.bytes, [&](auto zero) { return add(read<decltype(zero)>(row + c * x.stride[3])); });
  return !(carries & bits.sign());
}

DenseMask dense_mask(Tensor x, bool is_bias, bool covers_last_keys) {
  if (covers_last_keys) std::swap(x.shape[0], x.shape[1]), std::swap(x.stride[0], x.stride[1]);  // it has no heads
  const Bits bits = bits_of(is_bias ? x.dtype : Dtype::int8);
  const uint64_t minus_infinity = bits.sign() | bits.exponent, ones = bits.sign() >> (8 * bits.bytes - 1);
  DenseMask mask{x, is_bias, covers_last_keys, bits.bytes, x.data + x.span(bits.bytes), 0, 0x0101010101010101, 0};
  if (is_bias) mask.hidden = minus_infinity, mask.neutral = 0, mask.least = minus_infinity - ones;
  return mask;
}

// One query's rows of a dense mask, under all heads.
struct QueryRows {
  const DenseMask& mask;
  const Problem& problem;
  Index sequence, query;

  template <class Test>
  bool all(Test test) const {
    for (Index head = 0; head < (mask.differs_by_head() ? mask.x.shape[1] : 1); ++head) {
      if (!test(MaskRow(mask, problem, sequence, head, query))) return false;
    }
    return true;
  }

  // The hull of what each finds. A head is asked only about the keys outside what is known.
  Range hull(Range keys, Range (MaskRow::*find)(Range) const) const {
    Range found{keys.first, keys.first};
    all([&](const MaskRow& row) {
      found = found.hull((row.*find)({keys.first, found.first})).hull((row.*find)({found.end, keys.end}));
      return found.size() < keys.size();
    });
    return found;
  }
};

// Many models write finfo.min for a hidden key. Beside a key with any other bias, its weight is exactly zero.
Range without_least(const QueryRows& rows, Range keys) {
  const Problem& problem = rows.problem;
  if (problem.dense_masks.size() > 1 || problem.sparse() || rows.mask.x.dtype == Dtype::float16) return keys;
  const Range rest = rows.hull(keys, &MaskRow::not_least), last{rest.end - 1, rest.end};
  const auto outweighs = [&](const MaskRow& row) { return !row.hides_all(last) && row.not_least(last).size(); };
  return rest.size() && rest.size() < keys.size() && rows.all(outweighs) ? rest : keys;
}

Extent extent_of(const Problem& problem, Index index, Index query) {
  const Sequence& sequence = problem.sequences[index];
  Extent extent{problem.visible_keys(sequence, query), {}, {}};
  if (const Tensor& ranges = problem.key_ranges) {
    const auto bound = [&](Index side) { return ranges.integer(0, sequence.q_row, sequence.q_start + query, side); };
    extent.keys = extent.keys.within({std::min(bound(0), sequence.seqlen_k), std::max<Index>(bound(1), 0)});
  }
  for (const DenseMask& mask : problem.dense_masks) {
    const QueryRows rows{mask, problem, index, query};
    if (extent.keys.size()) extent.keys = rows.hull(extent.keys, &MaskRow::not_hidden);
    if (extent.keys.size() && mask.is_bias) extent.keys = without_least(rows, extent.keys);
  }
  if (!extent.keys.size()) return {};
  for (const DenseMask& mask : problem.dense_masks) {
    const QueryRows rows{mask, problem, index, query};
    const Range holes = rows.hull(extent.keys, &MaskRow::not_neutral);
    extent.holes = extent.holes.hull(holes);
    if (holes.size() > extent.gap.size() && rows.all([&](const MaskRow& row) { return row.hides_all(holes); }))
      extent.gap = holes;
  }
  return extent;
}

// Whether a sequence has the same extents as the one before it.
bool repeats(const Problem& problem, Index index) {
  if (!index || problem.key_ranges) return false;
  const Sequence &sequence = problem.sequences[index], &before = problem.sequences[index - 1];
  const auto by_sequence = [](const DenseMask& mask) { return mask.x.stride[0]; };
  return sequence.seqlen_q == before.seqlen_q && sequence.seqlen_k == before.seqlen_k &&
         std::none_of(problem.dense_masks.begin(), problem.dense_masks.end(), by_sequence);
}

}  // namespace

void find_extents(Problem& problem, int threads) {
  if (problem.attn_bias) problem.dense_masks.push_back(dense_mask(problem.attn_bias, true, false));
  if (problem.attn_mask) problem.dense_masks.push_back(dense_mask(problem.attn_mask, false, false));
  if (problem.tree_mask) problem.dense_masks.push_back(dense_mask(problem.tree_mask, false, true));
  if (problem.dense_masks.empty() && !problem.key_ranges) return;

  std::vector<std::pair<Index, Range>> tasks;  // a sequence, and some of its queries
  const Index count = problem.sequences.size();
  Index queries = 0, entries = 0;
  for (Index index = 0; index < count; ++index)
    queries += repeats(problem, index) ? 0 : problem.sequences[index].seqlen_q;
  problem.extents.resize(queries);
  Extent* unused = problem.extents.data();
  for (Index index = 0; index < count; ++index) {
    Sequence& sequence = problem.sequences[index];
    if (repeats(problem, index)) {
      sequence.extents = unused - sequence.seqlen_q;
      continue;
    }
    sequence.extents = std::exchange(unused, unused + sequence.seqlen_q);
    entries += sequence.seqlen_q * (problem.dense_masks.empty() ? 1 : sequence.seqlen_k);
    for (Index first = 0; first < sequence.seqlen_q; first += kQueriesPerTask)
      tasks.emplace_back(index, Range{first, std::min(first + kQueriesPerTask, sequence.seqlen_q)});
  }
  parallel_for(tasks.size(), entries < kLeastParallelEntries ? 1 : threads, [&](Index task) {
    const auto [index, part] = tasks[task];
    for (Index query = part.first; query < part.end; ++query)
      problem.sequences[index].extents[query] = extent_of(problem, index, query);
  });
  for (Sequence& sequence : problem.sequences)
    sequence.first_seen = problem.seen_keys(sequence, {0, sequence.seqlen_q}).first;
}

void MaskRow::gather(const int32_t* keys, Index first_key, Range columns, char* entries) const {
  with_size(mask_.bytes, [&, data = data_, stride = mask_.x.stride[3], covered = keys_](auto zero) {
    using Entry = decltype(zero);
    const Entry neutral = mask_.neutral;
    for (Index column = columns.first; column < columns.end; ++column) {
      const Index place = (keys ? keys[column] : first_key + column) - covered.first;
      const Entry entry =
          std::size_t(place) < std::size_t(covered.size()) ? read<Entry>(data + place * stride) : neutral;
      std::memcpy(entries + (column - columns.first) * sizeof entry, &entry, sizeof entry);
    }
  });
}

bool MaskRow::hides_all(Range keys) const {
  return keys.first >= keys_.first && first_other(keys, mask_.hidden) >= keys.end;
}

Range MaskRow::not_hidden(Range keys) const {
  return others(keys.within(keys_), mask_.hidden).hull(keys.within({0, keys_.first}));
}

Range MaskRow::not_neutral(Range keys) const { return others(keys.within(keys_), mask_.neutral); }

Range MaskRow::not_least(Range keys) const { return others(keys, mask_.least); }

// The first of the keys whose entry is not the pattern's, or else their end.
Index MaskRow::first_other(Range keys, uint64_t pattern) const {
  const Index bytes = mask_.bytes, shift = __builtin_ctzll(bytes);
  Index key = keys.first;
  if (!mask_.x.stride[3] && keys.size()) return matches(data_, bytes, pattern) ? keys.end : key;
  if (mask_.x.stride[3] == bytes) {
    while (key + (64 >> shift) <= keys.end && all_match<8>(at(key), pattern)) key += 64 >> shift;
    for (; key + (8 >> shift) <= keys.end; key += 8 >> shift) {
      if (const uint64_t other = read<uint64_t>(at(key)) ^ pattern) return key + (__builtin_ctzll(other) / 8 >> shift);
    }
  }
  while (key < keys.end && matches(at(key), bytes, pattern)) ++key;
  return key;
}

// From the first such key to the last.
Range MaskRow::others(Range keys, uint64_t pattern) const {
  const Index bytes = mask_.bytes, shift = __builtin_ctzll(bytes), first = first_other(keys, pattern);
  Index end = keys.end;
  if (mask_.x.stride[3] == bytes) {
    while (end - (64 >> shift) >= first && all_match<8>(at(end) - 64, pattern)) end -= 64 >> shift;
    while (end - (8 >> shift) >= first && all_match<1>(at(end) - 8, pattern)) end -= 8 >> shift;
  }
  while (end > first && matches(at(end - 1), bytes, pattern)) --end;
  return {first, end};
}

bool is_spoilt(const Problem& problem, Slot slot, Index head_k) {
  const auto finite = [&](const Tensor& x, const Tensor& scale) {
    const int headroom = scale.dtype == Dtype::float64 ? 9 + 1024 - 128 : 9;  // for a stored value, in fp32's range
    return is_finite(x, x.at(slot.row, slot.token, head_k), 0) &&
           is_finite(scale, scale.at(slot.row, slot.token, head_k), headroom);
  };
  return !(finite(problem.k, problem.k_scale) && finite(problem.v, problem.v_scale));
}

}  // namespace fac
