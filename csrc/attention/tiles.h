// Walks over the tiles of keys that a run of queries sees, dense or sparse, and lists the rows that see each.
#pragma once

#include "attention/problem.h"

namespace fac {

constexpr Index kMostTileKeys = 512;

// A row is one query under one head of a GQA group: row = (query - queries.first) * group + head in the group.
// A column is a key's place in the tile.
struct Tile {
  Range keys;   // within which its own lie
  Index count;  // of its keys
  std::vector<int32_t> rows;

  // The keys of a gathered tile are those that one query has chosen and can see. Other tiles' are consecutive.
  bool gathered = false;
  alignas(64) int32_t chosen[kMostTileKeys];  // by column, and then -1

  // Only in a careful walk.
  std::vector<int32_t> spoilt;  // the columns that these rows do not see, and that are not finite
  Index stand_in = 0;           // the column that is read in their place
  bool continued = false;       // the next tile has the same keys, for other rows

  FAC_INLINE Index key(Index column) const { return gathered ? chosen[column] : keys.first + column; }

  // Where to read each column.
  void locate(const Problem& problem, const Sequence& sequence, Slot* slots) const;
};

// Tiles lie within `keys`, and hold at most `tile_size` of them. Where one starts does not depend on `queries`, so that
// a row has the same bits among any other rows.
//
// The products give a hidden key a weight of zero, and zero times NaN is NaN. So a pass whose results are not finite
// runs again on a `careful` walk, which searches each tile for such keys and keeps them from the rows that do not see
// them.
class TileWalk {
 public:
  TileWalk(const Problem& problem, Index sequence, Index head_k, Range queries, Range keys, Index tile_size,
           bool careful);
  ~TileWalk();

  // Goes over the same queries and keys again, for another head.
  void restart(Index head_k);

  // Null at the end. The tile before this one stays valid too, so that a caller can look ahead.
  const Tile* next();

 private:
  // These fill *tile_, and return false at the end.
  bool take_consecutive_keys();
  bool take_chosen_keys();

  template <class Body>
  void for_each_choice(Index query, Range blocks, Body body) const;
  void sort_queries_by_block();
  void list_chosen_keys(Index query);
  void list_rows(Index block, Range keys);
  void add(Index query, Range heads, Range keys);
  bool is_hidden(Index query, Index g, Range keys, bool by_any_mask) const;

  bool find_spoilt();
  std::vector<int32_t> spoilt_and_hidden(Index row) const;
  void take_run_of_rows();

  const Problem& problem_;
  const Index sequence_index_, group_, tile_size_;
  const Sequence& sequence_;
  const Range queries_, all_keys_;
  const Index least_key_;
  const bool careful_;
  Index head_k_;
  Range keys_;                   // that remain
  bool skipped_ = true;          // a dense mask hid the tile from the last query
  std::vector<Extent> extents_;  // by query
  Range blocks_{};               // that keys_ reaches into, under block_indices
  // The queries that select block b are selecting_[starts_[b - blocks_.first]] onwards.
  std::vector<Index> starts_;
  std::vector<int32_t> selecting_;
  // For gathered tiles: the current query, its keys in order, and how many of them earlier tiles took.
  Index query_ = -1, taken_ = 0;
  std::vector<int32_t> chosen_;
  std::vector<uint64_t> marks_;  // a bit for each block, clear between uses
  Tile tiles_[2], *tile_ = tiles_;
  Tile divided_;  // a tile with all its spoilt columns, and the rows that have yet to take it
};

}  // namespace fac
