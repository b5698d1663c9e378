// The matrix product in tile registers, as AMX has them. The sums reach the vector registers through memory.
#pragma once

#include "matmul/operands.h"

namespace fac::FAC_ISA {

template <class Registers>
struct TileEngine {
  static constexpr Index kSide = 16, kRowStep = kSide, kDepthStep = kSide;
  using Session = Registers;

  template <class Word, class Left, class Right, class Finish, class BeforeTile>
  static void multiply_panel(Index rows, Range columns, Index depth, Left left, Right right, const Finish finish,
                             BeforeTile before_tile) {
    static_assert(decltype(left.column_stride)::value == 1, "a tile is loaded row by row");
    alignas(64) float sums[2 * kSide][kPanel];
    for (Index row = 0; row < rows; row += 2 * kSide) {
      const Index count = std::min(2 * kSide, rows - row);
      for (Index j = 0; j < columns.size(); j += 2 * kSide) {
        with_constant<2>(ceil_div(count, kSide), [&](auto down) FAC_LAMBDA {
          with_constant<2>((columns.size() - j) / kSide, [&](auto across) FAC_LAMBDA {
            Registers::template multiply<decltype(down)::value, across()>(
                depth, left.at(row, 0), left.row_stride, right.at(0, j), right.row_stride, sums[0] + j, kPanel);
          });
        });
      }
      with_constant<kTileVectors>(columns.size() / kLanes, [&](auto vectors) FAC_LAMBDA {
        for (Index i = 0; i < count; ++i) {
          if (i % kTileRows == 0) before_tile();
          finish(row + i, columns.first, reinterpret_cast<const Floats(&)[vectors()]>(sums[i]));
        }
      });
    }
  }
};

}  // namespace fac::FAC_ISA
