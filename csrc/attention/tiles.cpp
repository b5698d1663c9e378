#include "attention/tiles.h"

#include <numeric>
#include <utility>

namespace fac {

TileWalk::TileWalk(const Problem& problem, Index sequence, Index head_k, Range queries, Range keys, Index tile_size)
    : problem_(problem),
      sequence_index_(sequence),
      head_k_(head_k),
      group_(problem.group()),
      tile_size_(tile_size),
      sequence_(problem.sequences[sequence]),
      queries_(queries),
      keys_(keys.within(problem.visible_keys(sequence_, queries))),
      least_key_(std::max(keys.first, problem.visible_keys(sequence_, 0).first)),
      visible_(queries.size()) {
  for (Index i = 0; i < queries.size(); ++i) visible_[i] = problem.visible_keys(sequence_, queries.first + i);
  if (problem.block_indices && keys_.size()) sort_queries_by_block();
}

TileWalk::~TileWalk() = default;

const Tile* TileWalk::next() {
  const Index block_size = problem_.sparse() ? problem_.block_k : sequence_.seqlen_k;
  tile_ = tiles_ + (tile_ == tiles_);
  while (keys_.size()) {
    const Index block = keys_.first / block_size, piece = keys_.first % block_size / tile_size_;
    const Index end = block * block_size + std::min(block_size, (piece + 1) * tile_size_);
    const Range keys{std::max(block * block_size + piece * tile_size_, least_key_), std::min(end, keys_.end)};
    keys_.first = end;
    tile_->keys = {keys.first, keys.first};  // grows to the last key that some row sees
    tile_->rows.clear();
    tile_->rows.reserve(queries_.size() * group_);
    list_rows(block, keys);
    if (!tile_->rows.empty()) return tile_;
  }
  return nullptr;
}

void TileWalk::list_rows(Index block, Range keys) {
  const Range all_heads{0, group_};
  if (problem_.block_indices) {
    for (Index i = starts_[block - first_block_]; i < starts_[block - first_block_ + 1]; ++i) {
      add(selecting_[i], all_heads, keys);
    }
  } else if (const Tensor& mask = problem_.block_mask) {
    const Index block_q = problem_.block_q;
    const bool per_query_head = mask.shape[1] > problem_.heads_k();
    for (Index q_block = queries_.first / block_q; q_block * block_q < queries_.end; ++q_block) {
      const Range queries = queries_.within({q_block * block_q, (q_block + 1) * block_q});
      for (Index g = 0; g < (per_query_head ? group_ : 1); ++g) {
        if (!*mask.at(sequence_index_, per_query_head ? head_k_ * group_ + g : head_k_, q_block, block)) continue;
        const Range heads = per_query_head ? Range{g, g + 1} : all_heads;
        for (Index query = queries.first; query < queries.end; ++query) add(query - queries_.first, heads, keys);
      }
    }
  } else {
    // The queries that see a tile are consecutive.
    Range queries{0, queries_.size()};
    while (queries.size() && !visible_[queries.first].within(keys).size()) ++queries.first;
    while (queries.size() && !visible_[queries.end - 1].within(keys).size()) --queries.end;
    if (queries.size()) tile_->keys.end = visible_[queries.end - 1].within(keys).end;
    tile_->rows.resize(queries.size() * group_);
    std::iota(tile_->rows.begin(), tile_->rows.end(), queries.first * group_);
  }
}

inline void TileWalk::add(Index query, Range heads, Range keys) {
  const Range seen = visible_[query].within(keys);
  if (!seen.size()) return;
  tile_->keys.end = std::max(tile_->keys.end, seen.end);
  for (Index g = heads.first; g < heads.end; ++g) tile_->rows.push_back(query * group_ + g);
}

// A counting sort. Repeats, and indices that select nothing, are left out.
void TileWalk::sort_queries_by_block() {
  const Tensor& indices = problem_.block_indices;
  first_block_ = keys_.first / problem_.block_k;
  const Index blocks = ceil_div(keys_.end, problem_.block_k) - first_block_;
  std::vector<std::pair<int32_t, int32_t>> choices;  // block, query
  std::vector<int32_t> last_query(blocks, -1);
  starts_.assign(blocks + 2, 0);
  for (Index query = 0; query < queries_.size(); ++query) {
    for (Index slot = 0; slot < indices.shape[3]; ++slot) {
      const Index index = indices.integer(sequence_.q_row, sequence_.q_start + queries_.first + query, head_k_, slot);
      if (index < first_block_ || index >= first_block_ + blocks) continue;
      const Index block = index - first_block_;
      if (std::exchange(last_query[block], query) == query) continue;
      choices.emplace_back(block, query);
      ++starts_[block + 2];
    }
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  selecting_.resize(choices.size());
  for (const auto& [block, query] : choices) selecting_[starts_[block + 1]++] = query;
}

}  // namespace fac
