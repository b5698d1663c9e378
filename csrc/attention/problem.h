// One attention call. The fields are those of Python's Request, which has checked them.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/tensor.h"

namespace fac {

// What the window and the masks leave of a query's keys, under all heads together.
struct Extent {
  Range keys;   // from the first that it sees to the last, or else {0, 0}
  Range holes;  // the part of those where a dense mask hides a key or changes a score
  Range gap;    // a part of that which is all hidden, as between a shared prefix and a query's own keys

  // From the first that it sees among these keys to the last, as far as this can tell.
  FAC_INLINE Range within(Range tile) const {
    const Range seen = keys.within(tile);
    if (!gap.end) return seen;
    return seen.within({0, gap.first}).hull(seen.within({gap.end, seen.end}));
  }
};

struct Sequence {
  Index q_row, q_start, seqlen_q, k_row, k_start, seqlen_k;
  Extent* extents = nullptr;  // by query, if the call has masks
  Index first_seen = 0;       // the first key in any of those
};

// One sequence's part of a tensor with a row for each query and head. A copy of the strides can stay in registers.
struct TokenRows {
  FAC_INLINE TokenRows(const Tensor& x, const Sequence& sequence)
      : base(x.at(sequence.q_row, sequence.q_start, 0)), token_stride(x.stride[1]), head_stride(x.stride[2]) {}

  FAC_INLINE char* at(Index query, Index head) const { return base + query * token_stride + head * head_stride; }

  char* const base;
  const Index token_stride, head_stride;
};

// attn_bias, attn_mask or tree_mask, as (sequence, head, query, key).
struct DenseMask {
  Tensor x;
  bool is_bias, covers_last_keys;  // a tree does: as many as there are queries
  Index bytes;                     // of an entry
  const char* end;                 // of the last entry
  // The entries that hide a key, that change nothing, and that are finfo.min, each repeated to fill a word.
  uint64_t hidden, neutral, least;

  FAC_INLINE bool differs_by_head() const { return x.stride[1]; }
};

// The tokens that a call appends to a sequence: where they lie in k_new and v_new, and the first one's rotary position.
struct Addition {
  Index row, start, count, position;
};

// A key's place in the first two axes of k and v.
struct Slot {
  Index row, token;
};

constexpr Index kBFloat16Precision = 8, kFloat16Precision = 11, kFloat32Precision = 24;

struct Problem {
  Tensor q, k, v, qv, block_table, k_scale, v_scale, qk_descale, v_descale, alibi_slopes, s_aux;
  Tensor block_indices, block_mask, seed;
  Tensor attn_mask, attn_bias, key_ranges, tree_mask, dbias;
  Tensor cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, cache_leftpad, cache_batch_idx;  // read into `sequences`
  Tensor out, lse;  // written by the forward pass, and read by the backward pass. The forward pass can do without lse
  Tensor dout, dq, dk, dv;  // the gradients are contiguous, and only the sequences' tokens are written
  Tensor k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens;  // of Python's NewTokens, if any
  std::vector<Sequence> sequences;                                                // which count the new tokens
  std::vector<Addition> additions;     // for each sequence, if there is a k_new
  std::vector<DenseMask> dense_masks;  // the bias first
  std::vector<Extent> extents;         // of all sequences
  bool rotary_interleaved = true;
  double softmax_scale = 1, softcap = 0, dropout_p = 0;
  Index window_left = -1, window_right = -1, attention_chunk = 0, block_q = 0, block_k = 0, num_splits = 0;
  Index max_seqlen_q = -1, max_seqlen_k = -1;
  Index precision = kFloat32Precision;  // the significant bits that the output must have, which its type may exceed

  FAC_INLINE Index heads_k() const { return k.shape[2]; }
  FAC_INLINE Index group() const { return q.shape[2] / heads_k(); }
  FAC_INLINE Index head_dim() const { return q.shape[3]; }
  FAC_INLINE Index head_dim_v() const { return out.shape[3]; }
  FAC_INLINE Index capacity() const { return k.shape[1] * block_table.shape[3]; }
  FAC_INLINE bool sparse() const { return block_k > 0; }
  FAC_INLINE bool tiles_differ_by_head() const {
    return attn_mask.stride[1] || block_mask.stride[1] || block_indices.stride[2];
  }

  // A small block makes a poor tile, so each query's are gathered into tiles of its own instead. That reads each key
  // anew for each query, which pays only for tiny blocks if there are many queries and few heads in a group.
  FAC_INLINE bool gathers(const Sequence& sequence) const {
    return block_indices && block_k < 32 && (block_k < 4 * group() || sequence.seqlen_q < 64);
  }

  // The twin of _core/attention/new_tokens.py's queries_advance.
  FAC_INLINE bool queries_advance() const {
    const auto bounds = [capacity = capacity()](Index side) { return 0 <= side && side < capacity; };
    return attention_chunk > 0 || bounds(window_left) || bounds(window_right);
  }

  // The twin of _core/attention/masking.py's visible_keys. Neither end ever decreases from one query to the next.
  FAC_INLINE Range visible_keys(const Sequence& sequence, Index query) const {
    const Index diagonal = query + sequence.seqlen_k - sequence.seqlen_q;
    Range keys{0, sequence.seqlen_k};
    if (window_left >= 0) keys.first = std::max(keys.first, diagonal - window_left);
    if (window_right >= 0) keys.end = std::min(keys.end, diagonal + window_right + 1);
    if (attention_chunk > 0) {
      const Index chunk_start = diagonal < 0 ? -attention_chunk : round_down(diagonal, attention_chunk);
      keys = keys.within({chunk_start, chunk_start + attention_chunk});
    }
    return keys;
  }

  // From the first query's first key to the last query's last.
  FAC_INLINE Range visible_keys(const Sequence& sequence, Range queries) const {
    return {visible_keys(sequence, queries.first).first, visible_keys(sequence, queries.end - 1).end};
  }

  // The same two after the masks, which keep no order between queries.
  FAC_INLINE Extent extent(const Sequence& sequence, Index query) const {
    return sequence.extents ? sequence.extents[query] : Extent{visible_keys(sequence, query), {}, {}};
  }
  Range seen_keys(const Sequence& sequence, Range queries) const;

  FAC_INLINE Index first_seen(const Sequence& sequence) const {
    return sequence.extents ? sequence.first_seen : visible_keys(sequence, 0).first;
  }

  Index page(const Sequence& sequence, Index column) const;

  // Calls body(first slot, number of keys) for each run of these keys that lies in one page or row.
  template <class Body>
  FAC_INLINE void for_each_run(const Sequence& sequence, Range keys, Body body) const {
    const Index first = sequence.k_start + keys.first, page_size = k.shape[1];
    if (!keys.size()) return;
    if (!block_table) return body(Slot{sequence.k_row, first}, keys.size());
    Index column = first / page_size, token = first % page_size;
    for (Index left = keys.size(); left > 0; left -= page_size - token, token = 0)
      body(Slot{page(sequence, column++), token}, std::min(left, page_size - token));
  }

  void locate(const Sequence& sequence, Range keys, Slot* slots) const;
  void locate(const Sequence& sequence, const int32_t* keys, Index count, Slot* slots) const;
};

// Applies FIELD to each field that comes from the Request, after PART to the name of the part that holds it.
#define FAC_REQUEST_FIELDS(PART, FIELD)                                                                              \
  FIELD(q), FIELD(k), FIELD(v), FIELD(qv), PART(layout), FIELD(cu_seqlens_q), FIELD(cu_seqlens_k), FIELD(seqused_q), \
      FIELD(seqused_k), FIELD(cache_leftpad), FIELD(cache_batch_idx), FIELD(block_table), FIELD(max_seqlen_q),       \
      FIELD(max_seqlen_k), PART(mask), FIELD(attn_mask), FIELD(key_ranges), FIELD(tree_mask), FIELD(block_indices),  \
      FIELD(block_mask), FIELD(window_left), FIELD(window_right), FIELD(attention_chunk), FIELD(block_q),            \
      FIELD(block_k), PART(scores), FIELD(alibi_slopes), FIELD(attn_bias), FIELD(s_aux), FIELD(seed),                \
      FIELD(softmax_scale), FIELD(softcap), FIELD(dropout_p), PART(storage), FIELD(k_scale), FIELD(v_scale),         \
      FIELD(qk_descale), FIELD(v_descale), PART(options), FIELD(num_splits), PART(new), FIELD(k_new), FIELD(v_new),  \
      FIELD(cu_seqlens_k_new), FIELD(rotary_cos), FIELD(rotary_sin), FIELD(rotary_seqlens), FIELD(rotary_interleaved)

}  // namespace fac
