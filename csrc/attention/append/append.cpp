#include "attention/append/append.h"

#include <memory>
#include <optional>

#include "attention/append/token.h"

namespace fac {
namespace {

using FAC_ISA::for_each_token;
using FAC_ISA::Token;

Index bytes_of(Dtype dtype) { return dtype == Dtype::float64 ? 8 : FAC_ISA::element_bytes(dtype); }

void copy(char* to, const char* from, Index bytes) { std::memcpy(to, from, bytes); }

// Contiguous memory for `rows` by `tokens` tokens like those of x. What x shares between heads or channels is held
// once.
class Staged : public Tensor {
 public:
  Staged(const Tensor& x, Index rows, Index tokens, bool shares = false)
      : Tensor{nullptr, true, x.dtype, {rows, tokens, x.shape[2], x.shape[3]}} {
    Index bytes = bytes_of(dtype);
    for (int axis = 3; axis >= 0; bytes *= shape[axis--]) {
      if (shares && axis >= 2 && !x.stride[axis]) shape[axis] = 1;
      stride[axis] = shape[axis] == 1 ? 0 : bytes;
    }
    memory_.reset(data = new char[bytes]);
  }

  // Calls visit(ours, theirs, bytes) for each piece of token n that is contiguous in x's slot too.
  template <class Visit>
  void each_piece(Index n, const Tensor& x, Slot slot, Visit visit) const {
    const Index size = bytes_of(dtype), step = x.stride[3] == size ? shape[3] : 1;
    for (Index head = 0; head < shape[2]; ++head) {
      for (Index c = 0; c < shape[3]; c += step)
        visit(at(0, n, head, c), x.at(slot.row, slot.token, head, c), step * size);
    }
  }

 private:
  std::unique_ptr<char[]> memory_;
};

struct NewToken {
  Slot source, target;
  Index position;
};

std::vector<NewToken> list_new_tokens(const Problem& problem) {
  std::vector<NewToken> tokens;
  for (std::size_t i = 0; i < problem.sequences.size(); ++i) {
    const Sequence& sequence = problem.sequences[i];
    const Addition& added = problem.additions[i];
    for (Index n = 0, key = sequence.seqlen_k - added.count; n < added.count; ++n, ++key) {
      NewToken& token = tokens.emplace_back(NewToken{{added.row, added.start + n}, {}, added.position + n});
      problem.locate(sequence, {key, key + 1}, &token.target);
    }
  }
  return tokens;
}

void rotate(Token& token, const Problem& problem, Index position) {
  token.rotate(problem.rotary_cos, problem.rotary_sin, {0, position}, problem.rotary_interleaved);
}

// The new keys or the new values as they will be stored, with their scales if every slot has its own.
class Entries {
 public:
  Entries(const Tensor& cache, const Tensor& scale, const std::vector<NewToken>& tokens)
      : cache_(cache), scale_(scale), tokens_(tokens), stored_(cache, 1, tokens.size()) {
    const auto varies = [&](int axis) { return scale.stride[axis] || cache.shape[axis] == 1; };
    if (varies(0) && varies(1) && (scale.stride[0] || scale.stride[1])) scales_.emplace(scale, 1, tokens.size(), true);
  }

  void encode(const Problem& problem, const Tensor& source, bool rotates, int threads) {
    for_each_token(source, tokens_.size(), threads, [&](Token& token, Index n) {
      const NewToken& places = tokens_[n];
      if (!rotates && !scale_) return stored_.each_piece(n, source, places.source, copy);
      token.load_from(places.source);
      if (rotates) rotate(token, problem, places.position);
      if (!scale_) return token.store_in(stored_, {0, n});
      if (rotates) token.round_to_source_type();
      if (!scales_) return token.quantize_into(stored_, {0, n}, scale_, places.target);
      token.fit_scales(*scales_, {0, n}, cache_.dtype);
      token.quantize_into(stored_, {0, n}, *scales_, {0, n});
    });
  }

  // Exchanges token n with what its slot holds. A second call undoes that.
  void exchange(Index n) const {
    const auto swap = [](char* ours, char* theirs, Index bytes) {
      using FAC_ISA::Words;
      for (; bytes >= Index(sizeof(Words)); bytes -= sizeof(Words), ours += sizeof(Words), theirs += sizeof(Words)) {
        const Words a = read<Words>(ours), b = read<Words>(theirs);
        FAC_ISA::store(ours, b), FAC_ISA::store(theirs, a);
      }
      std::swap_ranges(ours, ours + bytes, theirs);
    };
    stored_.each_piece(n, cache_, tokens_[n].target, swap);
    if (scales_) scales_->each_piece(n, scale_, tokens_[n].target, swap);
  }

 private:
  const Tensor &cache_, &scale_;
  const std::vector<NewToken>& tokens_;
  const Staged stored_;
  std::optional<Staged> scales_;
};

// Padding is left unwritten, since no kernel reads it.
Staged rotated_queries(const Problem& problem, int threads) {
  std::vector<NewToken> queries;
  for (std::size_t i = 0; i < problem.sequences.size(); ++i) {
    const Sequence& sequence = problem.sequences[i];
    for (Index n = 0; n < sequence.seqlen_q; ++n) {
      const Slot slot{sequence.q_row, sequence.q_start + n};
      queries.push_back({slot, slot, problem.additions[i].position + (problem.queries_advance() ? n : 0)});
    }
  }
  Staged rotated(problem.q, problem.q.shape[0], problem.q.shape[1]);
  for_each_token(problem.q, queries.size(), threads, [&](Token& token, Index n) {
    token.load_from(queries[n].source);
    rotate(token, problem, queries[n].position);
    token.store_in(rotated, queries[n].target);
  });
  return rotated;
}

}  // namespace

void append_and_forward(Problem& problem, int threads, void (*forward)(const Problem&, int threads)) {
  const std::vector<NewToken> tokens = list_new_tokens(problem);
  Entries keys(problem.k, problem.k_scale, tokens), values(problem.v, problem.v_scale, tokens);
  keys.encode(problem, problem.k_new, bool(problem.rotary_cos), threads);
  values.encode(problem, problem.v_new, false, threads);
  std::optional<Staged> rotated;
  if (problem.rotary_cos) problem.q = rotated.emplace(rotated_queries(problem, threads));

  for (std::size_t n = 0; n < tokens.size(); ++n) keys.exchange(n), values.exchange(n);
  try {
    forward(problem, threads);
  } catch (...) {
    for (std::size_t n = tokens.size(); n-- > 0;) values.exchange(n), keys.exchange(n);
    throw;
  }
}

void copy_queries(const Problem& problem, int) {
  const Tensor& q = problem.q;  // which rotating has made contiguous
  if (problem.out)
    copy(problem.out.data, q.data, q.shape[0] * q.shape[1] * q.shape[2] * q.shape[3] * bytes_of(q.dtype));
}

}  // namespace fac
