// The matrix product for an instruction that multiplies two rows by two columns, as Arm's BFMMLA does.
#pragma once

#include "matmul/registers.h"

namespace fac::FAC_ISA {

// Takes whole tiles of a whole panel. The rest goes to the RegisterEngine, whose sums have the same bits.
struct BlockEngine : RegisterEngine {
  template <class Word, class Left, class Right, class Finish, class BeforeTile>
  static FAC_INLINE void multiply_panel(Index rows, Range columns, Index depth, Left left, Right right,
                                        const Finish& finish, BeforeTile before_tile) {
    const bool pays = columns.size() == kPanel && depth <= kMostDepth && rows >= 2 * kTileRows;
    const Index done = pays ? round_down(rows, kTileRows) : 0;
    if (pays) multiply_tiles<Word>(done, columns.first, depth, left, right, finish, before_tile);
    RegisterEngine::multiply_panel<Word>(
        rows - done, columns, depth, left.from(done, 0), right,
        [finish, done](Index i, Index j, const auto& sums) FAC_LAMBDA { finish(done + i, j, sums); }, before_tile);
  }

 private:
  static constexpr Index kMostDepth = 288;  // 18 KiB of stack, and enough for the 576 channels of latent attention
  static constexpr int kDown = kTileRows / 2, kAcross = kPanel / 2;  // a tile's blocks

  // Lanes for `shuffle`: one half of each side, either interleaved or one after the other.
  template <int Half>
  static constexpr int zipped(int lane) {
    return lane % 2 * kLanes + Half * 2 + lane / 2;
  }

  template <int Half>
  static constexpr int joined(int lane) {
    return lane / 2 * kLanes + Half * 2 + lane % 2;
  }

  // Two words, in the first half of a vector.
  static FAC_INLINE Words load_half(const void* address) {
    using Doubles = double __attribute__((vector_size(4 * kLanes)));
    return Words(Doubles{read<double>(address)});
  }

  // Two rows of the left operand from `row` on, and two of their words from k on.
  template <class Word, class RowStride, class DepthStride>
  static FAC_INLINE Words left_block(Matrix<Word, RowStride, DepthStride> left, Index row, Index k) {
    if constexpr (std::is_same_v<DepthStride, Fixed<1>>) {
      return shuffle<joined<0>>(load_half(left.at(row, k)), load_half(left.at(row + 1, k)));
    } else {
      return shuffle<zipped<0>>(load_half(left.at(row, k)), load_half(left.at(row, k + 1)));
    }
  }

  template <class Word, class Left, class Right, class Finish, class BeforeTile>
  static __attribute__((noinline)) void multiply_tiles(Index rows, Index column, Index depth, const Left& shared_left,
                                                       Right right, const Finish& shared_finish,
                                                       BeforeTile before_tile) {
    static_assert(kLanes == 4 && sizeof(Word) == 4);
    // Copies cannot be aliased by what `finish` stores.
    const Left left = shared_left;
    const Finish finish = shared_finish;
    // Shuffles take the same pipelines as products, so the panel is rearranged once for all the rows.
    Words blocks[kMostDepth / 2][kAcross];
    for (Index k = 0; k < depth; k += 2) {
      FAC_UNROLL
      for (int j = 0; j < kTileVectors; ++j) {
        const Words first = read<Words>(right.at(k, j * kLanes));
        const Words second = k + 1 < depth ? read<Words>(right.at(k + 1, j * kLanes)) : Words{};
        blocks[k / 2][2 * j] = shuffle<zipped<0>>(first, second);
        blocks[k / 2][2 * j + 1] = shuffle<zipped<1>>(first, second);
      }
    }
    for (Index row = 0; row < rows; row += kTileRows) {
      before_tile();
      Floats sums[kDown][kAcross];
      FAC_UNROLL
      for (int i = 0; i < kDown; ++i) {
        FAC_UNROLL
        for (int j = 0; j < kAcross; ++j) sums[i][j] = Floats{};
      }
      const auto add = [&](const Words* right_blocks, auto block_from) FAC_LAMBDA {
        Packed<Word> held[kDown];
        FAC_UNROLL
        for (int i = 0; i < kDown; ++i) held[i] = {block_from(row + 2 * i)};
        FAC_UNROLL
        for (int j = 0; j < kAcross; ++j) {
          FAC_UNROLL
          for (int i = 0; i < kDown; ++i) sums[i][j] = multiply_add_block(held[i], {right_blocks[j]}, sums[i][j]);
        }
      };
      for (Index step = 0; step < depth / 2; ++step) {
        add(blocks[step], [&](Index i) FAC_LAMBDA { return left_block(left, i, 2 * step); });
      }
      if (depth % 2) {
        add(blocks[depth / 2], [&](Index i) FAC_LAMBDA {
          return Words{uint32_t(*left.at(i, depth - 1)), 0, uint32_t(*left.at(i + 1, depth - 1)), 0};
        });
      }
      FAC_UNROLL
      for (int i = 0; i < kDown; ++i) {
        Floats upper[kTileVectors], lower[kTileVectors];
        FAC_UNROLL
        for (int j = 0; j < kTileVectors; ++j) {
          const Floats a = sums[i][2 * j], b = sums[i][2 * j + 1];
          upper[j] = shuffle<joined<0>>(a, b), lower[j] = shuffle<joined<1>>(a, b);
        }
        finish(row + 2 * i, column, upper);
        finish(row + 2 * i + 1, column, lower);
      }
    }
  }
};

}  // namespace fac::FAC_ISA
