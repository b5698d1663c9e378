#include "attention/tiles.h"

#include <numeric>
#include <utility>

#include "attention/masks.h"

namespace fac {

void Tile::locate(const Problem& problem, const Sequence& sequence, Slot* slots) const {
  gathered ? problem.locate(sequence, chosen, count, slots) : problem.locate(sequence, keys, slots);
  for (const Index column : spoilt) slots[column] = slots[stand_in];
}

TileWalk::TileWalk(const Problem& problem, Index sequence, Index head_k, Range queries, Range keys, Index tile_size,
                   bool careful)
    : problem_(problem),
      sequence_index_(sequence),
      group_(problem.group()),
      tile_size_(tile_size),
      sequence_(problem.sequences[sequence]),
      queries_(queries),
      all_keys_(keys.within(problem.seen_keys(sequence_, queries))),
      least_key_(std::max(keys.first, problem.first_seen(sequence_))),
      careful_(careful),
      extents_(queries.size()) {
  for (Index i = 0; i < queries.size(); ++i) extents_[i] = problem.extent(sequence_, queries.first + i);
  restart(head_k);
}

void TileWalk::restart(Index head_k) {
  head_k_ = head_k, keys_ = all_keys_, query_ = -1;
  if (!problem_.block_indices || !keys_.size()) return;
  blocks_ = {keys_.first / problem_.block_k, ceil_div(keys_.end, problem_.block_k)};
  problem_.gathers(sequence_) ? marks_.resize(ceil_div(blocks_.size(), 64)) : sort_queries_by_block();
}

TileWalk::~TileWalk() = default;

const Tile* TileWalk::next() {
  tile_ = tiles_ + (tile_ == tiles_);
  while (divided_.rows.empty()) {
    tile_->rows.clear();
    tile_->rows.reserve(queries_.size() * group_);
    tile_->spoilt.clear();
    tile_->continued = false;
    if (!keys_.size() || !(problem_.gathers(sequence_) ? take_chosen_keys() : take_consecutive_keys())) return nullptr;
    if (!tile_->rows.empty() && !(careful_ && find_spoilt())) return tile_;
  }
  take_run_of_rows();
  return tile_;
}

// Such a tile never spans two sparse blocks.
bool TileWalk::take_consecutive_keys() {
  const Index block_size = problem_.sparse() ? problem_.block_k : sequence_.seqlen_k;
  const Index block = keys_.first / block_size, piece = keys_.first % block_size / tile_size_;
  const Index end = block * block_size + std::min(block_size, (piece + 1) * tile_size_);
  const Range keys{std::max(block * block_size + piece * tile_size_, least_key_), std::min(end, keys_.end)};
  keys_.first = end;
  tile_->keys = {keys.first, keys.first};  // grows to the last key that some row sees
  skipped_ = true;
  list_rows(block, keys);
  tile_->count = tile_->keys.size();
  return true;
}

bool TileWalk::take_chosen_keys() {
  while (taken_ == Index(chosen_.size())) {
    if (query_ + 1 == queries_.size()) return false;
    list_chosen_keys(++query_);
  }
  Tile& tile = *tile_;
  tile.gathered = true;
  tile.count = std::min<Index>(tile_size_, chosen_.size() - taken_);
  std::fill(std::copy_n(&chosen_[taken_], tile.count, tile.chosen), tile.chosen + tile_size_, -1);
  taken_ += tile.count;
  // A row is finished by the tile that reaches the end of its keys.
  tile.keys = {tile.chosen[0],
               taken_ < Index(chosen_.size()) ? chosen_[taken_] : extents_[query_].keys.within(keys_).end};
  for (Index g = 0; g < group_; ++g) tile.rows.push_back(query_ * group_ + g);
  return true;
}

// Calls body(block - blocks_.first) for each of a query's block_indices that lies in `blocks`.
template <class Body>
void TileWalk::for_each_choice(Index query, Range blocks, Body body) const {
  const Tensor indices = problem_.block_indices;  // a copy cannot be aliased by what the body writes
  const Index row = sequence_.q_row, token = sequence_.q_start + queries_.first + query, head_k = head_k_;
  for (Index slot = 0, first = blocks_.first; slot < indices.shape[3]; ++slot) {
    const Index block = indices.integer(row, token, head_k, slot);
    if (block >= blocks.first && block < blocks.end) body(block - first);
  }
}

// In order, and without repeats.
void TileWalk::list_chosen_keys(Index query) {
  const Range keys = extents_[query].keys.within(keys_);
  const Index size = problem_.block_k;
  chosen_.clear(), taken_ = 0;
  if (!keys.size()) return;
  const Range blocks{keys.first / size, ceil_div(keys.end, size)};
  for_each_choice(query, blocks, [marks = marks_.data()](std::size_t i) { marks[i / 64] |= uint64_t{1} << i % 64; });
  chosen_.resize(std::min(keys.size(), problem_.block_indices.shape[3] * size));
  int32_t* next = chosen_.data();
  for (Index word = (blocks.first - blocks_.first) / 64; word * 64 < blocks.end - blocks_.first; ++word) {
    for (uint64_t bits = std::exchange(marks_[word], 0); bits; bits &= bits - 1) {
      const Index first = (blocks_.first + word * 64 + __builtin_ctzll(bits)) * size;
      *next++ = std::max(first, keys.first);
      if (size == 1) continue;
      for (Index key = next[-1] + 1; key < std::min(first + size, keys.end); ++key) *next++ = key;
    }
  }
  chosen_.resize(next - chosen_.data());
}

// A counting sort. Repeats, and indices that select nothing, are left out.
void TileWalk::sort_queries_by_block() {
  std::vector<std::pair<int32_t, int32_t>> choices;  // block, query
  std::vector<int32_t> last_query(blocks_.size(), -1);
  starts_.assign(blocks_.size() + 2, 0);
  for (Index query = 0; query < queries_.size(); ++query) {
    for_each_choice(query, blocks_, [&](Index block) {
      if (std::exchange(last_query[block], query) == query) return;
      choices.emplace_back(block, query);
      ++starts_[block + 2];
    });
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  selecting_.resize(choices.size());
  for (const auto& [block, query] : choices) selecting_[starts_[block + 1]++] = query;
}

FAC_INLINE void TileWalk::add(Index query, Range heads, Range keys) {
  const Range seen = extents_[query].within(keys);
  if (!seen.size()) return;
  // Hidden rows come in runs, so after a query that saw the tile, only every eighth is looked into.
  const bool suspect =
      (std::exchange(skipped_, false) || (queries_.first + query) % 8 == 0) && extents_[query].holes.holds(seen);
  bool hidden = false;
  for (Index g = heads.first; g < heads.end; ++g) {
    if (suspect && (g == heads.first || problem_.attn_mask.stride[1]))
      skipped_ |= hidden = is_hidden(query, g, seen, false);
    if (!hidden) tile_->rows.push_back(query * group_ + g), tile_->keys.end = std::max(tile_->keys.end, seen.end);
  }
}

void TileWalk::list_rows(Index block, Range keys) {
  const Range all_heads{0, group_};
  if (problem_.block_indices) {
    for (Index i = starts_[block - blocks_.first]; i < starts_[block - blocks_.first + 1]; ++i) {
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
  } else if (sequence_.extents) {
    for (Index query = 0; query < queries_.size(); ++query) add(query, all_heads, keys);
  } else {
    // The queries that see a tile are consecutive.
    Range queries{0, queries_.size()};
    while (queries.size() && !extents_[queries.first].within(keys).size()) ++queries.first;
    while (queries.size() && !extents_[queries.end - 1].within(keys).size()) --queries.end;
    if (queries.size()) tile_->keys.end = extents_[queries.end - 1].within(keys).end;
    tile_->rows.resize(queries.size() * group_);
    std::iota(tile_->rows.begin(), tile_->rows.end(), queries.first * group_);
  }
}

// Whether one mask hides all these keys from a row. A bias for each head seldom does, and is slow to look into.
bool TileWalk::is_hidden(Index query, Index g, Range keys, bool by_any_mask) const {
  return std::any_of(problem_.dense_masks.begin(), problem_.dense_masks.end(), [&](const DenseMask& mask) {
    if (!by_any_mask && mask.is_bias && mask.differs_by_head()) return false;
    return MaskRow(mask, problem_, sequence_index_, head_k_ * group_ + g, queries_.first + query).hides_all(keys);
  });
}

// If the tile has keys that are not finite, it becomes divided_.
bool TileWalk::find_spoilt() {
  Slot slots[kMostTileKeys];
  tile_->locate(problem_, sequence_, slots);
  for (Index column = 0; column < tile_->count; ++column) {
    if (is_spoilt(problem_, slots[column], head_k_)) tile_->spoilt.push_back(column);
  }
  if (tile_->spoilt.empty()) return false;
  divided_ = *tile_;
  std::vector<int32_t>& rows = divided_.rows;
  const auto sees_nothing = [&](Index row) { return Index(spoilt_and_hidden(row).size()) == divided_.count; };
  if (Index(divided_.spoilt.size()) == divided_.count)
    rows.erase(std::remove_if(rows.begin(), rows.end(), sees_nothing), rows.end());
  return true;
}

std::vector<int32_t> TileWalk::spoilt_and_hidden(Index row) const {
  std::vector<int32_t> columns;
  const Index query = row / group_, g = row % group_;
  std::copy_if(divided_.spoilt.begin(), divided_.spoilt.end(), std::back_inserter(columns), [&](Index column) {
    const Range key{divided_.key(column), divided_.key(column) + 1};
    return !extents_[query].within(key).size() || is_hidden(query, g, key, true);
  });
  return columns;
}

// The first of divided_'s rows, and those after it from which the same spoilt keys are hidden.
void TileWalk::take_run_of_rows() {
  Tile& tile = *tile_ = divided_;
  tile.spoilt = spoilt_and_hidden(tile.rows[0]);
  const auto differs = [&](Index row) { return spoilt_and_hidden(row) != tile.spoilt; };
  tile.rows.erase(std::find_if(tile.rows.begin() + 1, tile.rows.end(), differs), tile.rows.end());
  divided_.rows.erase(divided_.rows.begin(), divided_.rows.begin() + tile.rows.size());
  tile.continued = !divided_.rows.empty();
  // A finite key stands in if there is one, and otherwise one that these rows see anyway.
  const std::vector<int32_t>& unfit = Index(divided_.spoilt.size()) < tile.count ? divided_.spoilt : tile.spoilt;
  for (tile.stand_in = 0; std::binary_search(unfit.begin(), unfit.end(), tile.stand_in);) ++tile.stand_in;
}

}  // namespace fac
