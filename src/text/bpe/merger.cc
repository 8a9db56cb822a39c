#include "text/bpe/merger.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <queue>

#include "base/error.h"

namespace hadal {
namespace {

// Up to this length, scanning for the best pair beats keeping a queue.
constexpr size_t kShortPiece = 128;
constexpr int32_t kNone = -1;

// Gives candidate merges by rank, then by position. Nearly all candidates of one rank arrive from
// left to right, and those cost constant time, so a long piece takes linear time where a heap
// alone would not.
class MergeQueue {
 public:
  using Entry = std::pair<int32_t, int32_t>;  // Rank and position.

  bool empty() const { return in_order_.empty() && late_.empty(); }

  void Push(int32_t rank, int32_t position) {
    std::deque<int32_t>& positions = in_order_[rank];
    if (positions.empty() || positions.back() <= position) {
      positions.push_back(position);
    } else {
      late_.emplace(rank, position);
    }
  }

  Entry Pop() {
    if (const auto first = in_order_.begin(); first != in_order_.end()) {
      const Entry entry{first->first, first->second.front()};
      if (late_.empty() || entry < late_.top()) {
        first->second.pop_front();
        if (first->second.empty()) in_order_.erase(first);
        return entry;
      }
    }
    const Entry entry = late_.top();
    late_.pop();
    return entry;
  }

 private:
  std::map<int32_t, std::deque<int32_t>> in_order_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> late_;
};

}  // namespace

Merger::Merger(std::span<const std::string> vocabulary, std::span<const Merge> merges)
    : pairs_(std::bit_ceil(2 * merges.size() + 1)) {
  byte_tokens_.fill(kNone);
  for (int32_t id = 0; id < std::ssize(vocabulary); ++id) {
    if (vocabulary[id].size() == 1) byte_tokens_[static_cast<uint8_t>(vocabulary[id][0])] = id;
  }
  for (int32_t rank = 0; rank < std::ssize(merges); ++rank) {
    const auto [left, right, merged] = merges[rank];
    pairs_[Find(left, right)] = {left, right, rank, merged};
  }
}

void Merger::Append(std::string_view piece, std::vector<int32_t>& tokens) const {
  const size_t start = tokens.size();
  tokens.resize(start + piece.size());
  size_t end = start;
  for (const uint8_t byte : piece) {
    if (byte_tokens_[byte] != kNone) tokens[end++] = byte_tokens_[byte];
  }
  const std::span<int32_t> bytes = std::span(tokens).subspan(start, end - start);
  tokens.resize(start + (bytes.size() <= kShortPiece ? MergeShort(bytes) : MergeLong(bytes)));
}

size_t Merger::Find(int32_t left, int32_t right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t key = static_cast<uint64_t>(left) << 24 | static_cast<uint64_t>(right);
  for (size_t index = key * kGoldenRatio >> 36;; ++index) {
    index &= pairs_.size() - 1;
    const Slot& slot = pairs_[index];
    if (slot.rank == kNoRank || (slot.left == left && slot.right == right)) return index;
  }
}

size_t Merger::MergeShort(std::span<int32_t> tokens) const {
  // ranks[i] is the rank of the pair at i and i + 1.
  std::array<int32_t, kShortPiece> ranks;
  size_t size = tokens.size();
  if (size < 2) return size;
  const auto update = [&](size_t i) {
    ranks[i] = i + 1 < size ? Pair(tokens[i], tokens[i + 1]).rank : kNoRank;
  };
  for (size_t i = 0; i < size; ++i) update(i);
  while (true) {
    const size_t best = std::min_element(ranks.begin(), ranks.begin() + size) - ranks.begin();
    if (ranks[best] == kNoRank) return size;
    tokens[best] = Pair(tokens[best], tokens[best + 1]).merged;
    --size;
    for (size_t i = best + 1; i < size; ++i) {
      tokens[i] = tokens[i + 1];
      ranks[i] = ranks[i + 1];
    }
    update(best);
    if (best > 0) update(best - 1);
  }
}

size_t Merger::MergeLong(std::span<int32_t> tokens) const {
  if (tokens.size() >= static_cast<size_t>(kNoRank)) {
    Fail(ErrorCode::kInvalidArgument, "cannot tokenize an unbroken run of 2 GiB or more");
  }
  // A merged token stays in the place of its first byte. The other places that it covers are
  // negative, and the first and last of them hold minus its length, which links the neighbours.
  const auto size = static_cast<int32_t>(tokens.size());
  const auto next = [&](int32_t i) {
    return i + 1 < size && tokens[i + 1] < 0 ? i - tokens[i + 1] : i + 1;
  };
  const auto previous = [&](int32_t i) { return tokens[i - 1] < 0 ? i + tokens[i - 1] : i - 1; };
  MergeQueue queue;
  const auto offer = [&](int32_t left) {
    if (next(left) == size) return;
    const int32_t rank = Pair(tokens[left], tokens[next(left)]).rank;
    if (rank != kNoRank) queue.Push(rank, left);
  };
  for (int32_t i = 0; i < size; ++i) offer(i);
  while (!queue.empty()) {
    const auto [rank, left] = queue.Pop();
    if (tokens[left] < 0 || next(left) == size) continue;
    const int32_t right = next(left);
    const Slot& pair = Pair(tokens[left], tokens[right]);
    if (pair.rank != rank) continue;  // One side has merged with something else since.
    const int32_t end = next(right);
    tokens[left] = pair.merged;
    tokens[left + 1] = tokens[right] = tokens[end - 1] = left - end;
    if (left > 0) offer(previous(left));
    offer(left);
  }
  return std::remove_if(tokens.begin(), tokens.end(), [](int32_t token) { return token < 0; }) -
         tokens.begin();
}

}  // namespace hadal
