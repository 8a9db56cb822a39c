// Host memory through which a GPU hands experts to the CPU in the middle of a step, and the rule by
// which they divide them. Kernels and host code share this header.
//
// The GPU writes a request and then raises `posted`. The CPU writes the outputs and then copies
// that number to `answered`. The GPU waits for this before its next request.
#pragma once

#include <cstdint>

#include "base/portable.h"

namespace hadal::experts {

// Adjacent rows that one host expert multiplies.
struct alignas(16) Tile {
  int32_t expert;  // A group of the layer's host matrices.
  int32_t first_row;
  int32_t rows;
};

struct Request {
  int32_t layer;
  int32_t num_tokens;
  float swiglu_limit;
  int32_t num_tiles;
  int32_t num_link_tiles;  // The first tiles, which the GPU computes itself.
  int32_t link_width;      // Of every other tile, the GPU computes this many hidden channels.
};

struct MailboxHeader {
  alignas(128) uint32_t posted;
  Request request;
  uint32_t gave_up;  // Not 0 if the GPU has stopped waiting.
  alignas(128) uint32_t answered;
};

struct Mailbox {
  MailboxHeader* header = nullptr;
  Tile* tiles = nullptr;          // [rows]
  int32_t* row_tokens = nullptr;  // [rows]
  uint16_t* x = nullptr;          // [tokens, d], BF16
  uint16_t* out = nullptr;        // [rows, d], BF16; only the CPU's tiles are written
};

inline constexpr int kNoMatrixUnit = INT32_MAX;

// Seconds. The link's time does not depend on the rows, and the CPU's does.
struct TileCosts {
  float link = 0;
  float cpu_base = 0;
  float cpu_row = 0;
  // A tile with this many rows goes to the CPU's matrix unit, where 16 cost what this many do.
  int matrix_unit_rows = kNoMatrixUnit;

  // The rows that a tile counts as, in Cpu().
  HADAL_HOST_DEVICE int Weigh(int rows) const {
    return rows < matrix_unit_rows ? rows : CeilDiv(rows, 16) * matrix_unit_rows;
  }
  HADAL_HOST_DEVICE float Cpu(int tiles, int rows) const {
    return cpu_base * static_cast<float>(tiles) + cpu_row * static_cast<float>(rows);
  }
};

struct TileRank {
  int rank;  // Among the host's tiles: those with more rows come first.
  bool takes_link;
};

// The link takes the fullest tiles for as long as that lets the slower side end sooner. `rows` has
// `count` weighed entries, 0 for a tile that is not the host's.
HADAL_HOST_DEVICE inline TileRank RankTile(const int32_t* rows, int count, int index,
                                           const TileCosts& costs) {
  int rank = 0;
  int tiles_left = 0;
  int rows_left = 0;
  for (int other = 0; other < count; ++other) {
    const bool ahead = rows[other] > rows[index] || (rows[other] == rows[index] && other < index);
    rank += ahead;
    tiles_left += !ahead && rows[other] > 0;
    rows_left += ahead ? 0 : rows[other];
  }
  return {rank, costs.link * static_cast<float>(rank + 1) < costs.Cpu(tiles_left, rows_left)};
}

// With a token or two, whole tiles divide badly, so the link takes the first hidden channels of
// each instead. 0 if an expert is too narrow to be cut between scale blocks.
inline int LinkWidth(int width, const TileCosts& costs) {
  constexpr int kBlock = 128;
  if (width <= kBlock) return 0;
  const float share = costs.Cpu(1, 1) / (costs.Cpu(1, 1) + costs.link);
  const int blocks = static_cast<int>(share * static_cast<float>(width - 1) / kBlock);
  return (blocks > 0 ? blocks : 1) * kBlock;
}

// The most that RankTile gives the link, of `count` tiles of up to `capacity` rows.
inline int MaxLinkTiles(int count, int capacity, const TileCosts& costs) {
  const float cpu = costs.Cpu(1, costs.Weigh(capacity));
  const auto bound = static_cast<int>(static_cast<float>(count + 1) * cpu / (cpu + costs.link));
  return bound < count ? bound : count;
}

}  // namespace hadal::experts
