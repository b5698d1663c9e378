#include "attention/append.h"

#include <stdexcept>

namespace fac {
namespace {

// Calls visit(address, bytes) on each contiguous piece of one token.
template <class Visit>
void each_piece(const Tensor& x, Slot slot, Visit visit) {
  const Index size = x.dtype == Dtype::float32 ? 4 : 2, step = x.stride[3] == size ? x.shape[3] : 1;
  for (Index head = 0; head < x.shape[2]; ++head) {
    for (Index d = 0; d < x.shape[3]; d += step) visit(x.at(slot.row, slot.token, head, d), step * size);
  }
}

void read_token(const Tensor& x, Slot slot, std::vector<char>& tokens) {
  each_piece(x, slot, [&](const char* piece, Index bytes) { tokens.insert(tokens.end(), piece, piece + bytes); });
}

}  // namespace

Append::Append(const Problem& problem, const Tensor& k_new, const Tensor& v_new) : problem_(problem) {
  const Index count = k_new.shape[1];
  slots_.resize(problem.sequences.size() * count);
  for (Index b = 0; b < Index(problem.sequences.size()); ++b) {
    const Sequence& sequence = problem.sequences[b];
    if (sequence.seqlen_k < count) throw std::invalid_argument("cache_leftpad changed during the call");
    Slot* const slots = slots_.data() + b * count;
    problem.locate(sequence, {sequence.seqlen_k - count, sequence.seqlen_k}, slots);
    for (Index n = 0; n < count; ++n) {
      read_token(k_new, {b, n}, new_), read_token(v_new, {b, n}, new_);
      read_token(problem.k, slots[n], old_), read_token(problem.v, slots[n], old_);
    }
  }
}

void Append::write(const Tokens& tokens) const {
  const char* next = tokens.data();
  const auto fill = [&](char* piece, Index bytes) { std::memcpy(piece, next, bytes), next += bytes; };
  for (const Slot slot : slots_) each_piece(problem_.k, slot, fill), each_piece(problem_.v, slot, fill);
}

}  // namespace fac
