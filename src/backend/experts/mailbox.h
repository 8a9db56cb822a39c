// Host memory through which a GPU hands experts to the CPU in the middle of a step, and the rule by
// which they divide them. Kernels and host code share this header.
//
// The GPU writes a request and then raises `posted`. The CPU writes the outputs and then copies
// that number to `answered`. The GPU waits for this before its next request.
#pragma once

#include <cstdint>

#include "backend/expert_options.h"
#include "base/portable.h"

namespace hadal::experts {

// A place says where an expert's slot is: on the device from 0 up, and in host memory below. For
// this one, the CPU must be asked.
inline constexpr int32_t kUnlisted = INT32_MIN;

HADAL_HOST_DEVICE inline bool IsOnHost(int32_t place) { return place < 0 && place != kUnlisted; }

// Adjacent rows that the CPU multiplies by one expert.
struct alignas(16) Tile {
  int32_t place;
  int32_t first_row;
  int32_t rows;
  int32_t group;  // The expert, among those of its layer.
};

struct Request {
  uint32_t step;
  int32_t layer;
  int32_t num_tokens;
  float swiglu_limit;
  int32_t num_tiles;
  int32_t link_width;  // Of each tile that has a place, the GPU computes this many hidden channels.
};

// Engram asks for its rows through one of these too.
template <typename Question>
struct Correspondence {
  alignas(128) uint32_t posted;
  Question request;
  uint32_t gave_up;  // Not 0 if the GPU has stopped waiting.
  alignas(128) uint32_t answered;
};
using MailboxHeader = Correspondence<Request>;

struct Mailbox {
  MailboxHeader* header = nullptr;
  Tile* tiles = nullptr;          // [rows]
  int32_t* row_tokens = nullptr;  // [rows]
  uint16_t* x = nullptr;          // [tokens, d], BF16
  uint16_t* out = nullptr;        // [rows, d], BF16; only the CPU's tiles are written
};

inline constexpr int kNoMatrixUnit = INT32_MAX;

// Seconds. The link's time does not depend on the rows, and the CPU's does.
struct alignas(16) TileCosts {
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

// The link takes the fullest tiles for as long as that lets the slower side end sooner. `rows` has
// `count` weighed entries, 0 for a tile that is not the host's.
HADAL_HOST_DEVICE inline bool TakesLink(const int32_t* rows, int count, int index,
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
  return costs.link * static_cast<float>(rank + 1) < costs.Cpu(tiles_left, rows_left);
}

// The hidden channels of each expert that the link takes, where whole experts would divide badly.
// 0 if an expert is too narrow to be cut between scale blocks.
HADAL_HOST_DEVICE inline int LinkWidth(int width, int tiles, int rows, const TileCosts& costs) {
  constexpr int kBlock = 128;
  const int most = (width - 1) / kBlock;
  const float cpu = costs.Cpu(tiles, rows);
  const float share = cpu / (cpu + costs.link * static_cast<float>(tiles));
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): the share is never negative.
  const int blocks = static_cast<int>(share * static_cast<float>(width) / kBlock + 0.5F);
  return (blocks >= most ? most : blocks > 0 ? blocks : 1) * kBlock;
}

}  // namespace hadal::experts
