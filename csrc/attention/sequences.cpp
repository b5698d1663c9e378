#include "attention/sequences.h"

#include <limits>

namespace fac {
namespace {

Index element(const Tensor& x, Index i) { return x.integer(0, 0, 0, i); }

// Reads `x[i]` into `value` if there is an x. It must be from 0 to `most`.
bool read_up_to(const Tensor& x, Index i, Index most, Index& value) {
  if (x) value = element(x, i);
  return !x || (0 <= value && value <= most);
}

// Each offset is read once, so that another thread cannot change it between the check and the use.
class Offsets {
 public:
  Offsets(const Tensor& offsets, Index total) : offsets_(offsets), total_(total) {}

  bool start() { return read_up_to(offsets_, 0, total_, end_); }

  // Moves on to sequence i.
  bool next(Index i, Index& start, Index& length) {
    start = end_;
    if (!read_up_to(offsets_, i + 1, total_, end_) || end_ < start) return false;
    length = end_ - start;
    return true;
  }

 private:
  const Tensor& offsets_;
  const Index total_;
  Index end_ = 0;
};

// Finds the new tokens of sequence i, and counts them in.
bool add_new_tokens(Problem& problem, Index i, Offsets& offsets) {
  Sequence& s = problem.sequences[i];
  const Index used = s.k_start + s.seqlen_k, positions = problem.rotary_cos.shape[2];
  Addition& added =
      problem.additions.emplace_back(Addition{problem.cu_seqlens_k_new ? 0 : i, 0, problem.k_new.shape[1], used});
  if (problem.cu_seqlens_k_new && !offsets.next(i, added.start, added.count)) return false;
  if (used + added.count > problem.capacity()) return false;
  s.seqlen_k += added.count;
  if (!problem.rotary_cos) return true;
  const Index queries = problem.queries_advance() ? s.seqlen_q : std::min<Index>(s.seqlen_q, 1);
  return read_up_to(problem.rotary_seqlens, i, positions, added.position) &&
         added.position + std::max(added.count, queries) <= positions;
}

// Servers free the pages before the first key that any query sees.
bool has_its_pages(const Problem& problem, const Sequence& sequence, Index added) {
  const Index first_seen = sequence.seqlen_q ? problem.visible_keys(sequence, 0).first : sequence.seqlen_k;
  const Index first = std::min(first_seen, sequence.seqlen_k - added), page_size = problem.k.shape[1];
  if (first >= sequence.seqlen_k) return true;
  const Index end = ceil_div(sequence.k_start + sequence.seqlen_k, page_size);
  for (Index column = (sequence.k_start + first) / page_size; column < end; ++column) {
    const Index page = problem.block_table.integer(0, 0, sequence.k_row, column);
    if (page < 0 || page >= problem.k.shape[0]) return false;
  }
  return true;
}

// The longest sequence that the caller's bound and the masks allow. Axis 2 holds the queries, and axis 3 the keys.
Index longest_allowed(const Problem& p, Index max_seqlen, int axis, Index block_size) {
  Index most = max_seqlen < 0 ? std::numeric_limits<Index>::max() : max_seqlen;
  if (p.block_mask) most = std::min(most, p.block_mask.shape[axis] * block_size);
  if (p.tree_mask && axis == 2) most = std::min(most, p.tree_mask.shape[2]);
  for (const Tensor* x : {&p.attn_mask, &p.attn_bias}) {
    if (x->shape[axis] != 1) most = std::min(most, x->shape[axis]);
  }
  return most;
}

bool holds_its_ranges(const Tensor& key_ranges, const Sequence& s) {
  for (Index query = s.q_start; query < s.q_start + s.seqlen_q; ++query) {
    for (Index side : {0, 1}) {
      const Index key = key_ranges.integer(0, s.q_row, query, side);
      if (key < 0 || key > s.seqlen_k) return false;
    }
  }
  return true;
}

}  // namespace

bool find_sequences(Problem& problem) {
  const Problem& p = problem;
  const Tensor& table = p.block_table;
  const Index batch = p.cu_seqlens_q ? p.cu_seqlens_q.shape[3] - 1 : p.q.shape[0];
  const Index capacity = p.capacity(), k_rows = table ? table.shape[2] : p.k.shape[0];
  const Index most_q = longest_allowed(p, p.max_seqlen_q, 2, p.block_q);
  const Index most_k = longest_allowed(p, p.max_seqlen_k, 3, p.block_k);
  // Beside a table, the offsets of the keys give only their lengths.
  Offsets queries(p.cu_seqlens_q, p.q.shape[1]);
  Offsets keys(p.cu_seqlens_k, table ? std::numeric_limits<Index>::max() : capacity);
  Offsets new_tokens(p.cu_seqlens_k_new, p.k_new.shape[1]);
  if (!queries.start() || !keys.start() || !new_tokens.start()) return false;

  problem.sequences.resize(batch);
  for (Index i = 0; i < batch; ++i) {
    Sequence& s = problem.sequences[i];
    s = {p.cu_seqlens_q ? 0 : i, 0, p.q.shape[1], p.cu_seqlens_k && !table ? 0 : i, 0, capacity};
    if (p.cu_seqlens_q && !queries.next(i, s.q_start, s.seqlen_q)) return false;
    if (p.cu_seqlens_k && !(keys.next(i, s.k_start, s.seqlen_k) && s.seqlen_k <= capacity)) return false;
    if (table) s.k_start = 0;
    Index leftpad = 0;
    if (!read_up_to(p.seqused_q, i, s.seqlen_q, s.seqlen_q) || !read_up_to(p.seqused_k, i, s.seqlen_k, s.seqlen_k) ||
        !read_up_to(p.cache_batch_idx, i, k_rows - 1, s.k_row) ||
        !read_up_to(p.cache_leftpad, i, s.seqlen_k, leftpad)) {
      return false;
    }
    s.k_start += leftpad;
    s.seqlen_k -= leftpad;
    if (p.k_new && !add_new_tokens(problem, i, new_tokens)) return false;
    if (s.seqlen_q > most_q || s.seqlen_k > most_k) return false;
    if (p.key_ranges && !holds_its_ranges(p.key_ranges, s)) return false;
    if (table && !has_its_pages(p, s, p.k_new ? p.additions[i].count : 0)) return false;
  }
  return true;
}

void clear_padding(const Problem& problem) {
  const Tensor &out = problem.out, &lse = problem.lse;
  const Index row_bytes = out.shape[3] * (out.dtype == Dtype::float32 ? 4 : 2), count = problem.sequences.size();
  const float no_keys = -std::numeric_limits<float>::infinity();
  const auto clear = [&](Index row, Index first, Index end) {
    for (Index token = first; token < end; ++token) {
      for (Index head = 0; head < out.shape[2]; ++head) {
        std::memset(out.at(row, token, head), 0, row_bytes);
        if (lse) std::memcpy(lse.at(0, row, head, token), &no_keys, sizeof no_keys);
      }
    }
  };
  for (Index i = 0; i < count; ++i) {
    const Sequence& s = problem.sequences[i];
    if (i == 0) clear(0, 0, s.q_start);
    const Index end = problem.cu_seqlens_q && i + 1 < count ? problem.sequences[i + 1].q_start : out.shape[1];
    clear(s.q_row, s.q_start + s.seqlen_q, end);
  }
}

}  // namespace fac
