// The five matrix products of the backward pass, for a block of rows and a tile of keys.
#pragma once

#include "attention/backward/schedule.h"
#include "runtime/scratch.h"

namespace fac {

constexpr Index kBackwardRows = 96;                  // in a block
constexpr Index kBackwardLine = kBackwardKeys + 16;  // rows a power of two apart would share cache sets

struct BackwardBlock {
  const int32_t* rows;  // as in Tile
  Index count;
  Range columns;             // the part of the tile that these rows see
  float *weights, *dscores;  // [row][kBackwardLine]
};

// Rows of fp32 sums, padded to whole vectors.
struct SumRows {
  float* data;
  Index stride;

  FAC_INLINE float* operator[](Index row) const { return data + row * stride; }
};

// For a loop over one head's rows, row i of which starts at address(i). They lie too far apart for the hardware to
// guess. A few rows are over too soon, so then this fetches those of the next key head, which has `heads` of x's heads.
template <class Address>
FAC_INLINE void prefetch_after(const Tensor& x, Index heads, Index i, Index count, Address address) {
  constexpr Index kAhead = 16;
  const char* row = count <= 4 * kAhead ? address(i) + heads * x.stride[2] : address(std::min(i + kAhead, count - 1));
  const Index bytes = std::min<Index>(x.shape[3] * x.stride[3], 1024);
  for (Index byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 0, 2);
}

// These live in a task's Scratch, and are never destroyed.
class BackwardProducts {
 public:
  // Takes q and dout for a chunk of queries.
  virtual void load_rows(const Sequence& sequence, Index head_k, Range queries) = 0;

  // Takes k and v for a tile. The slots must last as long as it does.
  virtual void load_keys(const Slot* slots, Index count, float softmax_scale) = 0;

  // Takes a block's rows, unless multiply_tokens has.
  virtual void select_rows(const BackwardBlock& block) = 0;

  // weights = q . k, and dscores = dout . v
  virtual void multiply_tokens(const BackwardBlock& block) = 0;

  // dv += weights' * dout, dk += dscores' * q, and dq += dscores * k. The lines must be zero outside
  // block.columns, as far as whole pairs of vectors reach.
  virtual void add_gradients(const BackwardBlock& block, SumRows dq, SumRows dk, SumRows dv) = 0;
};

// For chunks of at most `rows` rows.
using MakeProducts = BackwardProducts* (*)(const Problem& problem, const Sequence& sequence, Index rows,
                                           Scratch& scratch);

namespace FAC_ISA {
MakeProducts float_products();  // null in a build that extends another
}

namespace FAC_ROOT {
MakeProducts float_products();
void run_backward(const Problem& problem, int threads, MakeProducts make_products);
}  // namespace FAC_ROOT

}  // namespace fac
