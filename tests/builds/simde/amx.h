// The tile instructions that the kernels use, after the pseudocode of Intel's Software Developer's Manual.
// Whatever would fault on the processor traps here. Loads and stores are instrumented, so a sanitizer sees them.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace emulated {

struct TileState {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
  uint32_t words[8][16][16];
};

inline thread_local TileState tiles;

inline void require(bool condition) {
  if (!condition) __builtin_trap();
}

inline void require_configured(int tile) { require(tiles.palette == 1 && tile < 8 && tiles.rows[tile]); }

inline void tile_release() { tiles = {}; }

inline void tile_loadconfig(const void* config) {
  tile_release();
  __builtin_memcpy(&tiles, config, 64);
  require(tiles.palette == 1 && tiles.start_row == 0);
  for (const uint8_t byte : tiles.reserved) require(byte == 0);
  for (int tile = 0; tile < 16; ++tile) {
    require(tiles.rows[tile] <= (tile < 8 ? 16 : 0) && tiles.row_bytes[tile] <= (tile < 8 ? 64 : 0));
    require(!tiles.rows[tile] == !tiles.row_bytes[tile]);
  }
}

inline void tile_zero(int tile) {
  require_configured(tile);
  __builtin_memset(tiles.words[tile], 0, sizeof tiles.words[tile]);
}

__attribute__((noinline)) inline void tile_loadd(int tile, const void* base, long stride) {
  tile_zero(tile);
  for (int row = 0; row < tiles.rows[tile]; ++row) {
    __builtin_memcpy(tiles.words[tile][row], static_cast<const char*>(base) + row * stride, tiles.row_bytes[tile]);
  }
}

__attribute__((noinline)) inline void tile_stored(int tile, void* base, long stride) {
  require_configured(tile);
  for (int row = 0; row < tiles.rows[tile]; ++row) {
    __builtin_memcpy(static_cast<char*>(base) + row * stride, tiles.words[tile][row], tiles.row_bytes[tile]);
  }
}

// The kernels' threads already treat denormals as zero, as this instruction does.
// With EMULATE_FAULTY_AMX set, it loses a term, for the test of the self-check.
__attribute__((noinline, no_sanitize("address", "undefined"))) inline void tile_dpbf16ps(int c, int a, int b) {
  using Row = float __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  static const int lost = std::getenv("EMULATE_FAULTY_AMX") != nullptr;
  require_configured(c), require_configured(a), require_configured(b);
  require(c != a && c != b && a != b && tiles.rows[c] == tiles.rows[a] && tiles.row_bytes[c] == tiles.row_bytes[b]);
  require(tiles.row_bytes[a] == 4 * tiles.rows[b]);
  for (int m = 0; m < tiles.rows[c]; ++m) {
    Row even{}, odd{}, sums;
    for (int k = lost; k < tiles.rows[b]; ++k) {
      const Bits left = tiles.words[a][m][k] - Bits{};
      Bits right;
      __builtin_memcpy(&right, tiles.words[b][k], sizeof right);
      even += Row(left << 16) * Row(right << 16);
      odd += Row(left & 0xffff0000) * Row(right & 0xffff0000);
    }
    __builtin_memcpy(&sums, tiles.words[c][m], sizeof sums);
    sums += even + odd;
    __builtin_memcpy(tiles.words[c][m], &sums, sizeof sums);
  }
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig emulated::tile_loadconfig
#define _tile_release emulated::tile_release
#define _tile_zero emulated::tile_zero
#define _tile_loadd emulated::tile_loadd
#define _tile_stored emulated::tile_stored
#define _tile_dpbf16ps emulated::tile_dpbf16ps
