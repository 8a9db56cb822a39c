// The kernels that take the tiles of host experts out of a layer's routing, and bring back what the
// CPU made of them. They are ordinary launches, so a step with them is still one graph.
#pragma once

#include <cstdint>

#include "backend/experts/mailbox.h"
#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

struct TileSplit {
  ExpertTile* tiles = nullptr;  // [num_tiles]; the host's become empty
  int num_tiles = 0;
  int first_host_group = 0;
  // [num_link_tiles]: those that the GPU computes, with the host's groups counted from 0.
  ExpertTile* link_tiles = nullptr;
  int num_link_tiles = 0;
};

// Leaves every host tile to the GPU. The two lists are equally long.
void SplitTiles(Stream& stream, const TileSplit& split);

// In device memory, zero at first. It describes the latest HandOver.
struct HandOverState {
  uint32_t num_posted;
  int32_t num_tiles;  // 0: nothing was posted.
  int32_t num_link_tiles;
};

struct HandOverArgs {
  TileSplit split;
  experts::TileCosts costs;
  // If not 0, the link gets every host tile, for this many hidden channels, and the CPU the rest.
  int link_width = 0;
  experts::Mailbox mailbox;
  HandOverState* state = nullptr;
  ExpertTile* host_tiles = nullptr;  // [split.num_tiles], scratch that lasts until Collect
  int layer = 0;
  float swiglu_limit = 0;
  Tensor x;                             // [T, d], BF16
  const int32_t* row_tokens = nullptr;  // [out.rows]
  Tensor out;                           // [rows, d], BF16, contiguous
};

// Divides the host's tiles between the link and the CPU, and posts the request if there are any.
void HandOver(Stream& stream, const HandOverArgs& args);

// Waits for the answer and copies or adds the CPU's rows to `out`. If none comes within some 20 s,
// it marks the mailbox and traps, which fails all later work.
void Collect(Stream& stream, const HandOverArgs& args);

}  // namespace hadal::gpu
