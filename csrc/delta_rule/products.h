// Products of small matrices.
#pragma once

#include "delta_rule/rows.h"
#include "matmul/matmul.h"

namespace fac::FAC_ISA {

// A left operand that is read down its columns.
struct Transposed {
  Rows rows;
};

FAC_INLINE auto operand(Rows x) { return by_rows<float>(x.data, x.stride); }
FAC_INLINE auto operand(Transposed x) { return by_columns<float>(x.rows.data, x.rows.stride); }

// What a product is added to.
struct Zero {
  FAC_INLINE Floats plus(Index, Index, Floats sums) const { return sums; }
};
struct Scaled {
  Rows rows;
  float factor = 1;
  FAC_INLINE Floats plus(Index i, Index j, Floats sums) const { return load(rows[i] + j) * factor + sums; }
};

struct ProductSizes {
  Index rows, depth, columns;
};

// out = start + left @ right. The result may overwrite `start`. An element's bits do not depend on its place.
template <class Left, class Start = Zero>
void product(Rows out, Left left, Rows right, ProductSizes sizes, Start start = {}) {
  const auto finish = [out, start](Index i, Index j, Floats sums)
                          FAC_LAMBDA { store(out[i] + j, start.plus(i, j, sums)); };
  constexpr int kTall = 8;  // with one vector of columns, the usual tile has too few sums to hide their latency
  if (sizes.columns == kLanes && sizes.rows % kTall == 0) {
    multiply_in_registers<kTall, 1, float>({0, sizes.rows}, 0, sizes.depth, operand(left), operand(right),
                                           each_vector(finish), [] {});
  } else {
    multiply(sizes.rows, {0, sizes.columns}, sizes.depth, operand(left), operand(right), finish);
  }
}

}  // namespace fac::FAC_ISA
