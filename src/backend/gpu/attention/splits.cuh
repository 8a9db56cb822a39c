// An attention block's view of Splits: which key tiles it takes, and where its result goes.
#pragma once

#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/splits.h"
#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

// Where row `row` of a unit goes in the end; null past the last token.
__device__ inline Bf16* OutputRow(const Splits& splits, int unit, int row) {
  const int token = unit * splits.unit_tokens + row / splits.heads;
  if (row >= splits.unit_rows() || token >= splits.out.rows) return nullptr;
  return splits.out.Row<Bf16>(token) + row % splits.heads * splits.width;
}

class Piece {
 public:
  // That of a block in Splits::Grid().
  __device__ static int OfBlock() { return blockIdx.z * gridDim.y + blockIdx.y; }

  // `count_tiles(unit)` is at least 1. Whole warps call this, and all get the same answer.
  template <typename CountTiles>
  __device__ Piece(const Splits& splits, int id, CountTiles count_tiles) : id_(id) {
    if (id_ >= splits.num_pieces) return;
    if (splits.even_pieces > 0) {
      unit_ = id_ / splits.even_pieces;
      index_ = id_ % splits.even_pieces;
      count_ = splits.even_pieces;
    } else {
      Deal(splits, count_tiles);
    }
  }

  // Given the tiles of unit(), settles this piece's share. False if it has none.
  // The `spare` pieces after those with tiles get none, and still count.
  __device__ bool Claim(int tiles, int spare = 0) {
    const int share = CeilDiv(tiles, count_ - spare);
    count_ = CeilDiv(tiles, share) + spare;
    first_tile_ = index_ * share;
    end_tile_ = min(tiles, first_tile_ + share);
    return index_ < count_;
  }

  // Tells the merge about the unit's pieces. Unlike the above, this must follow AwaitInputs().
  __device__ void Announce(const Splits& splits) const {
    if (splits.even_pieces != 1 && index_ == 0 && threadIdx.x == 0) {
      splits.ranges[unit_] = {id_, count_};
    }
  }

  __device__ int unit() const { return unit_; }
  __device__ bool is_spare() const { return first_tile_ >= end_tile_; }
  __device__ int first_tile() const { return first_tile_; }
  __device__ int end_tile() const { return end_tile_; }

  // Where to write the normalised result of a row; null if the unit has no such row.
  __device__ Bf16* Destination(const Splits& splits, int row) const {
    Bf16* out = OutputRow(splits, unit_, row);
    if (out == nullptr || count_ == 1) return out;
    return splits.partials + int64_t{Place(splits, row)} * splits.width;
  }

  // Where to write the row's log-sum; null if nothing will read it.
  __device__ float* LogSum(const Splits& splits, int row) const {
    if (count_ == 1 || row >= splits.unit_rows()) return nullptr;
    return splits.log_sums + Place(splits, row);
  }

  __device__ void StoreLogSum(const Splits& splits, int row, float log_sum) const {
    if (float* destination = LogSum(splits, row)) *destination = log_sum;
  }

  // Of the row in Splits::partials and Splits::log_sums.
  __device__ int Place(const Splits& splits, int row) const {
    return splits.FirstPlace(id_ - index_, count_, row) + index_;
  }

 private:
  template <typename CountTiles>
  __device__ void Deal(const Splits& splits, CountTiles count_tiles) {
    int total = 0;
    for (int unit = LaneIndex(); unit < splits.units; unit += kWarpSize) total += count_tiles(unit);
    // The half keeps exact shares from rounding down, and is too little to deal one piece more.
    const float pieces_per_tile = __fdividef(splits.shared_pieces + 0.5F, WarpSum(total));
    int dealt = 0;
    for (int first = 0; first < splits.units; first += kWarpSize) {
      const int unit = first + LaneIndex();
      const int own =
          unit < splits.units ? max(1, static_cast<int>(count_tiles(unit) * pieces_per_tile)) : 0;
      int end = own;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int before = __shfl_up_sync(kAllLanes, end, step);
        if (LaneIndex() >= step) end += before;
      }
      end += dealt;
      if (const uint32_t owners = __ballot_sync(kAllLanes, id_ < end); owners != 0) {
        const int lane = __ffs(owners) - 1;
        unit_ = first + lane;
        count_ = __shfl_sync(kAllLanes, own, lane);
        index_ = id_ - __shfl_sync(kAllLanes, end - own, lane);
        return;
      }
      dealt = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
  }

  int id_;
  // A piece that is left over counts as one too many of unit 0.
  int unit_ = 0;
  int index_ = 1;
  int count_ = 1;
  int first_tile_ = 0;
  int end_tile_ = 0;
};

}  // namespace hadal::gpu
