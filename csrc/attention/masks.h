// Reading attn_mask, attn_bias, tree_mask and key_ranges.
//
// Before a pass starts, each query's masks are reduced to its Extent. Padding, prefixes, spans and block-diagonal masks
// leave no holes in that, and are never read again.
#pragma once

#include "attention/problem.h"

namespace fac {

// Fills the problem's `dense_masks` and its sequences' `extents`, if it has any of the four.
void find_extents(Problem& problem, int threads);

// The entries of a dense mask for one query under one head. Earlier keys than `keys` count as neutral.
class MaskRow {
 public:
  FAC_INLINE MaskRow(const DenseMask& mask, const Problem& problem, Index sequence, Index head, Index query)
      : mask_(mask), data_(mask.x.at(sequence, head, query)) {
    const Sequence& s = problem.sequences[sequence];
    keys_ = {mask.covers_last_keys ? s.seqlen_k - s.seqlen_q : 0, s.seqlen_k};
  }

  FAC_INLINE const char* at(Index key) const { return data_ + (key - keys_.first) * mask_.x.stride[3]; }

  // These keys' entries can be read as vectors in each row that starts at most so many bytes after this one. Past the
  // sequence's last key they may hold anything.
  FAC_INLINE Index room_for(Range keys) const {
    return mask_.x.stride[3] == mask_.bytes && keys.first >= keys_.first ? mask_.end - at(keys.end) : -1;
  }

  // Copies the entry of keys[column] for each column, or of first_key + column if `keys` is null.
  void gather(const int32_t* keys, Index first_key, Range columns, char* entries) const;

  bool hides_all(Range keys) const;
  Range not_hidden(Range keys) const;   // from the first such key to the last
  Range not_neutral(Range keys) const;  // likewise
  Range not_least(Range keys) const;

 private:
  Index first_other(Range keys, uint64_t pattern) const;
  Range others(Range keys, uint64_t pattern) const;

  const DenseMask& mask_;
  const char* const data_;
  Range keys_;
};

// Whether a key, its value or their scales hold a NaN or an infinity, or could give one when multiplied.
bool is_spoilt(const Problem& problem, Slot slot, Index head_k);

}  // namespace fac
