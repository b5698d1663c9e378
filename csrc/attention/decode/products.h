// What the decode pass asks of a stored format. products.cpp fills this in for each format and instruction set.
#pragma once

#include "runtime/tensor.h"

namespace fac {

// A tile's tokens are visited as this many ascending streams, one token of each at a step, and through all of a task's
// heads. The hardware's prefetchers follow that order, and lose track of one head of consecutive tokens after another.
constexpr Index kStreams = 8;
constexpr Index kDecodeKeys = 256;               // in a tile
constexpr Index kDecodeLine = kDecodeKeys + 16;  // rows a power of two apart would share cache sets

// How far each stream's prefetches run ahead of the arithmetic, and the most columns that this may be.
constexpr Index kLeadBytes = 1024, kMostLead = 16 * kStreams;

// One visit to a tile's keys or values. A column is a token's place in the order of that visit.
struct Sweep {
  const char* const* tokens;  // by column, and then kMostLead of whatever is read next
  Index columns;              // a multiple of kStreams
  Range heads;
  Index head_bytes, channels;
  Index rows;  // of each head. Every array that goes with a sweep holds one head's rows after another's
  bool prefetches;

  FAC_INLINE Index token_bytes() const { return heads.size() * head_bytes; }
};

// The weighted values of one tile, as [panel of channels][row][kSumsPanel], so that rows lie a constant apart.
constexpr Index kSumsPanel = 64;

struct TileSums {
  float* data;
  Index rows;

  FAC_INLINE float* at(Index row, std::size_t channel) const {
    return data + (channel / kSumsPanel * rows + row) * kSumsPanel + channel % kSumsPanel;
  }
};

struct Products {
  Index load_channels;    // read at once. Queries and outputs are padded to a multiple of this
  float largest_integer;  // that can be stored, in magnitude. It is 0 unless the products are in integers

  // Moves a query's channels to where `dot` wants them, and an output's back from where `weigh` leaves them.
  void (*arrange_query)(float* query, Index channels);
  void (*arrange_output)(float* output, Index channels);

  // Turns floats into words, and returns what a word's 1 stands for. Integers leave their rounding errors in `values`.
  float (*round)(float* values, Index count, void* words);

  // lines[i][column] = queries[i] . token. Here and below, integers give sums of int32, and other words of fp32.
  void (*dot)(const Sweep& sweep, const void* const* queries, void* lines);

  // sums[i] += weights[i][column] * token. Lines of weights are kDecodeLine words apart.
  void (*weigh)(const Sweep& sweep, const void* weights, TileSums sums);
};

namespace FAC_ISA {
// The fastest for rows of this many channels that suit a query of that type.
Products products_for(Dtype stored, Index channels, Dtype query);
}  // namespace FAC_ISA

namespace FAC_BASE {
Products products_for(Dtype stored, Index channels, Dtype query);
}

}  // namespace fac
