// Walks over the tiles of keys that a run of queries sees, dense or sparse, and lists the rows that see each.
#pragma once

#include "attention/problem.h"

namespace fac {

// A row is one query under one head of a GQA group: row = (query - queries.first) * group + head in the group.
struct Tile {
  Range keys;
  std::vector<int32_t> rows;
};

class TileWalk {
 public:
  // Tiles lie within `keys`, hold at most `tile_size` of them, and never span two sparse blocks. Where one
  // starts does not depend on `queries`, so that a row has the same bits among any other rows.
  TileWalk(const Problem& problem, Index sequence, Index head_k, Range queries, Range keys, Index tile_size);
  ~TileWalk();

  // Null at the end. The tile before this one stays valid too, so that a caller can look ahead.
  const Tile* next();

 private:
  void sort_queries_by_block();
  void list_rows(Index block, Range keys);
  void add(Index query, Range heads, Range keys);

  const Problem& problem_;
  const Index sequence_index_, head_k_, group_, tile_size_;
  const Sequence& sequence_;
  const Range queries_;
  Range keys_;
  const Index least_key_;
  std::vector<Range> visible_;  // by query
  // For block_indices: the queries that select block b are selecting_[starts_[b - first_block_]] onwards.
  Index first_block_ = 0;
  std::vector<Index> starts_;
  std::vector<int32_t> selecting_;
  Tile tiles_[2], *tile_ = tiles_;
};

}  // namespace fac
