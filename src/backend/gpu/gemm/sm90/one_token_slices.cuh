// A warp's slices, and their way from memory to its slots.
#pragma once

#include "backend/gpu/gemm/sm90/one_token_products.cuh"

namespace hadal::gpu::sm90::one_token {

// A lane's pieces of a slot, those before `end`. With branches, the compiler would work out both
// addresses anew for each.
template <int kOffset = 0>
__device__ inline void CopyPieces(uint64_t policy, std::byte* target, const std::byte* source,
                                  int end) {
  asm volatile(
      "{ .reg .pred p; setp.gt.s32 p, %3, %4; "
      "@p cp.async.cg.shared.global.L2::cache_hint [%0 + %4], [%1 + %4], 16, %2; }" ::"r"(
          SharedAddress(target)),
      "l"(source), "l"(policy), "r"(end), "n"(kOffset)
      : "memory");
  if constexpr (constexpr int kNext = kOffset + kWarpSize * 16; kNext < kSlotBytes) {
    CopyPieces<kNext>(policy, target, source, end);
  }
}

// Lane i describes the warp's slice i, which is the block's slice i * warps + warp.
class WarpSlices {
 public:
  // Reads only weights, and tiles that are known to be there.
  __device__ WarpSlices(const Plan& plan, std::byte* shared)
      : plan_(plan),
        slots_(shared + WarpIndex() * kStages * kSlotBytes),
        lane_target_(HideFromAssembler(slots_ + LaneIndex() * 16)),
        policy_(CachePolicy(true)) {
    int rest = LaneIndex() * (blockDim.x / kWarpSize) + WarpIndex();
    int found = -1;
    Share share;
#pragma unroll 1
    for (int index = 0; index < plan.num_jobs && found < 0; ++index) {
      share = plan.jobs[index].ShareOf(blockIdx.x, gridDim.x);
      const int slices = share.count * plan.jobs[index].item_slices();
      if (rest < slices) {
        found = index;
      } else {
        rest -= slices;
      }
    }
    if (found >= 0) Describe(plan.jobs[found], found, share, rest);
    const bool waits = tile_ != nullptr && !plan.jobs[plan.num_jobs - 1].gemm.routing.awaited;
    count_ = __reduce_add_sync(kAllLanes, found >= 0 ? 1 : 0);
    known_ = __reduce_add_sync(kAllLanes, found >= 0 && !waits ? 1 : 0);
    if (!waits) Resolve(LoadTile());
  }

  __device__ int count() const { return count_; }
  __device__ int known() const { return known_; }  // These first ones do not wait for the router.

  __device__ int4 LoadTile() const { return tile_ != nullptr ? LoadInOrder(tile_) : int4{}; }
  // After the router has ended.
  __device__ void ResolveTheRest(int4 tile) {
    if (tile_ != nullptr) Resolve(tile);
  }

  // Commits one group of copies, empty past the end, so that waits can count groups.
  __device__ void Fetch(int index, int stage) const {
    if (index < count_) {
      const auto* source = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(source_), index));
      const int bytes = __shfl_sync(kAllLanes, bytes_, index);
      CopyPieces(policy_, lane_target_ + stage * kSlotBytes, source + LaneIndex() * 16,
                 bytes - LaneIndex() * 16);
    }
    CommitCopies();
  }

  // The slice must have arrived in every lane.
  __device__ HADAL_INLINE void Multiply(int index, int stage, std::byte* shared, float* out) const {
    const int work = __shfl_sync(kAllLanes, work_, index);
    const SliceInShared slice = {.weights = slots_ + stage * kSlotBytes,
                                 .input = shared + (work >> 8),
                                 .units = work & 15,
                                 .block_scales = {__shfl_sync(kAllLanes, scales_.x, index),
                                                  __shfl_sync(kAllLanes, scales_.y, index)}};
    MultiplySlice(plan_.jobs[work >> 4 & 15], slice, shared, out);
  }

 private:
  __device__ static int UnitShift(const Gemm& gemm) {
    return UnitCols(gemm.weight.element) == 64 ? 6 : 7;
  }

  // `slice` counts within the block's share of the job.
  __device__ void Describe(const Job& job, int index, Share share, int slice) {
    const Gemm& gemm = job.gemm;
    const int run = job.strip_slices.Quotient(slice);
    const int item = share.first + (run >> gemm.gated());
    const int expert = job.strips.Quotient(item);
    const int strip = item - expert * job.strips.value;
    const PackedMatrix& matrix = gemm.gated() && run % 2 == 1 ? gemm.up : gemm.weight;
    const int unit = (slice - run * job.strip_slices.value) * job.slice_units;
    const int units = min(job.slice_units, job.strip_units - unit);
    const int col = unit << UnitShift(gemm);
    const int group = gemm.routed() ? 0 : expert;
    const int input = job.input_offset + col / kRecordCols * kRecordBytes +
                      (expert - job.strips.Quotient(share.first)) * job.vector_bytes;
    source_ = matrix.Units(group, strip) + unit * matrix.unit_bytes;
    bytes_ = units * matrix.unit_bytes;
    work_ = input << 8 | index << 4 | units;
    if (matrix.element == Element::kE4m3) scales_source_ = matrix.BlockScales(group, strip) + unit;
    if (gemm.routed()) tile_ = gemm.routing.tiles + expert;
    // A tile's channels are the rows of its first product and the columns of its second.
    first_channel_ = gemm.gated() ? strip * kStripRows : col;
  }

  __device__ void Resolve(int4 words) {
    if (tile_ != nullptr) {
      const ExpertTile tile = {words.x, words.y, words.z, words.w};
      const Gemm& gemm = plan_.jobs[work_ >> 4 & 15].gemm;
      int units = tile.rows > 0 ? work_ & 15 : 0;
      if (tile.channels > 0) {
        const int left = max(tile.channels - first_channel_, 0);
        units = min(units, gemm.gated() ? left : left >> UnitShift(gemm));
      }
      const int64_t offset = gemm.weight.GroupOffset(tile.expert);
      source_ += offset;
      if (scales_source_ != nullptr) scales_source_ += offset >> 2;
      bytes_ = units * gemm.weight.unit_bytes;
      work_ = (work_ & ~15) | units;
      tile_ = nullptr;
    }
    if (scales_source_ == nullptr) return;
    if ((work_ & 15) > 0) scales_.x = scales_source_[0];
    if ((work_ & 15) > 1) scales_.y = scales_source_[1];
  }

  const Plan& plan_;
  std::byte* slots_;
  std::byte* lane_target_;
  uint64_t policy_;
  int count_;
  int known_;

  const std::byte* source_ = nullptr;
  int bytes_ = 0;
  int work_ = 0;  // The offset of its input, then four bits of its job and four of its units.
  float2 scales_ = {};
  const float* scales_source_ = nullptr;
  const ExpertTile* tile_ = nullptr;  // Until it is resolved.
  int first_channel_ = 0;
};

}  // namespace hadal::gpu::sm90::one_token
