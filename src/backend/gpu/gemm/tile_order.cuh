// Tiles of kTileTokens tokens by some weight rows: how many there are, and in which order they run.
#pragma once

#include "backend/gpu/core/device.cuh"
#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

// Of all groups or experts.
HADAL_HOST_DEVICE inline int TokenTiles(const Gemm& gemm) {
  return gemm.routed() ? gemm.routing.count
                       : gemm.weight.groups * CeilDiv<int>(gemm.x.rows, kTileTokens);
}

inline int RowTiles(const Gemm& gemm, int width) {
  return CeilDiv(gemm.weight.rows, gemm.gated() ? width / 2 : width);
}

// The place of `work` among token tiles (x) and row tiles (y). A band of token tiles walks the
// weights together, to share them in L2.
__device__ inline int2 PlaceInBands(int work, int token_tiles, int row_tiles) {
  constexpr int kBandTiles = 8;
  const int band = work / (kBandTiles * row_tiles) * kBandTiles;
  const int height = min(kBandTiles, token_tiles - band);
  const int inside = work - band * row_tiles;
  return {band + inside % height, inside / height};
}

struct Tile {
  int group;
  int io_group;  // Selects the columns of input and output.
  int first_token;
  int tokens;
  int row_tile;
};

// For a routed product this must follow AwaitInputs().
__device__ inline Tile TileAt(const Gemm& gemm, int token_tile, int row_tile) {
  if (gemm.routed()) {
    const ExpertTile tile = gemm.routing.tiles[token_tile];
    return {tile.expert, 0, tile.first_row, tile.rows, row_tile};
  }
  const int tokens = gemm.x.rows;
  const int group = token_tile / CeilDiv(tokens, kTileTokens);
  const int first = token_tile % CeilDiv(tokens, kTileTokens) * kTileTokens;
  return {group, group, first, min(kTileTokens, tokens - first), row_tile};
}

}  // namespace hadal::gpu
