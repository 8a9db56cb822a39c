// The exact top k of each row of scores, by one block per row. Bound by the latency of its passes.
//
// The k best entries all lie in the k groups with the best maxima: for an entry elsewhere, each of
// those groups holds one that beats it, ties included. So a long row is settled by selecting among
// its maxima and then inside the chosen groups, without reading the other scores. A very long one
// does the same with the maxima of its maxima first.
#include <algorithm>

#include "backend/gpu/core/batch_rows.cuh"
#include "backend/gpu/indexer/scores.cuh"

namespace hadal::gpu {
namespace {

constexpr int kBulkThreads = 256;  // With many rows, more blocks hide each other's barriers.
constexpr int kMaxPeaks = 4096;    // Maxima of maxima.

// Whether it pays to select among the maxima of `count` keys first.
HADAL_HOST_DEVICE bool ShouldNarrow(int count, int k) { return count > 2 * kScoreGroup * k; }

HADAL_HOST_DEVICE bool UsesPeaks(int groups, int k) {
  return ShouldNarrow(groups, k) && groups <= kMaxPeaks * kScoreGroup;
}

// Calls emit(rank, index) for the k best of `count` keys, ranked by ascending index.
// group_at(i) points at keys i * kScoreGroup onwards.
template <typename GroupAt, typename Emit>
__device__ void SelectBest(uint32_t (&bins)[kRadixBins], int count, int k, GroupAt group_at,
                           Emit emit) {
  constexpr int kRun = 4;
  // Keys past the end read as 0, and so lose to all others.
  const auto load = [&](int first, uint32_t(&keys)[kRun]) {
    uint4 run = {};
    if (first < count) {
      run = *reinterpret_cast<const uint4*>(group_at(first / kScoreGroup) + first % kScoreGroup);
    }
    keys[0] = run.x, keys[1] = run.y, keys[2] = run.z, keys[3] = run.w;
    for (int i = 1; i < kRun; ++i) keys[i] = first + i < count ? keys[i] : 0;
  };
  const auto visit = [&](auto add) {
    for (int first = kRun * threadIdx.x; first < count; first += 2 * kRun * blockDim.x) {
      uint32_t keys[2][kRun];
      load(first, keys[0]);
      load(first + kRun * blockDim.x, keys[1]);
      for (const uint32_t key : keys[0]) add(key, 1);
      if (first + kRun * blockDim.x >= count) break;
      for (const uint32_t key : keys[1]) add(key, 1);
    }
  };
  const Cut<uint32_t> cut = FindCut(bins, visit, [&](uint32_t) { return k; });

  // Each warp takes consecutive keys. The upper half of a tally counts ties with the cut.
  constexpr int kStep = kRun * kWarpSize;
  const int span = kStep * CeilDiv(count, kRun * blockDim.x);
  const int begin = WarpIndex() * span + kRun * LaneIndex();
  const auto tally_of = [&](const uint32_t(&keys)[kRun]) {
    uint32_t tally = 0;
    for (const uint32_t key : keys) tally += key > cut.key ? 1 : key == cut.key ? 1 << 16 : 0;
    return tally;
  };
  const auto widen = [](uint32_t tally) { return uint64_t{tally >> 16} << 32 | (tally & 0xffff); };
  uint64_t own = 0;
#pragma unroll 4
  for (int first = begin; first < begin + span; first += kStep) {
    uint32_t keys[kRun];
    load(first, keys);
    own += widen(WarpTotal(tally_of(keys)));
  }
  __shared__ uint2 warp_tallies[kWarpSize];
  if (LaneIndex() == 0) warp_tallies[WarpIndex()] = {uint32_t(own), uint32_t(own >> 32)};
  __syncthreads();
  if (own == 0) return;
  const uint2 earlier = LaneIndex() < WarpIndex() ? warp_tallies[LaneIndex()] : uint2{};
  uint64_t passed = uint64_t{WarpTotal(earlier.y)} << 32 | WarpTotal(earlier.x);
#pragma unroll 2
  for (int first = begin; first < begin + span; first += kStep) {
    uint32_t keys[kRun];
    load(first, keys);
    const uint32_t tally = tally_of(keys);
    const uint32_t through = WarpPrefixSum(tally);
    const uint64_t before = passed + widen(through - tally);
    passed += widen(__shfl_sync(kAllLanes, through, kWarpSize - 1));
    if (tally == 0) continue;
    uint32_t ties = before >> 32;
    uint32_t rank = static_cast<uint32_t>(before) + min(ties, cut.quota);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (keys[i] > cut.key || (keys[i] == cut.key && ties++ < cut.quota)) emit(rank++, first + i);
    }
  }
}

// The largest of each kScoreGroup keys.
__device__ void FindPeaks(const uint32_t* keys, int count, uint32_t* peaks) {
#pragma unroll 4
  for (int first = kScoreGroup * threadIdx.x; first < count; first += kScoreGroup * blockDim.x) {
    const uint4 low = *reinterpret_cast<const uint4*>(keys + first);
    const uint4 high = *reinterpret_cast<const uint4*>(keys + first + 4);
    const uint32_t group[kScoreGroup] = {low.x,  low.y,  low.z,  low.w,
                                         high.x, high.y, high.z, high.w};
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < kScoreGroup; ++i) peak = max(peak, first + i < count ? group[i] : 0);
    peaks[first / kScoreGroup] = peak;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    TopKKernel(const int32_t* positions, PagedCache keys, Scores scores, Tensor selection) {
  __shared__ uint32_t bins[kRadixBins];
  int32_t* const lists = DynamicShared<int32_t>();  // [k] chosen groups; for peaks, [k] and theirs.
  AdmitNextKernel();
  const int k = selection.cols;
  const int visible = keys.VisibleEntries(LoadBatchValue(positions + blockIdx.x));
  AwaitInputs();
  int32_t* out = selection.Row<int32_t>(blockIdx.x);
  if (visible <= k) {
    for (int i = threadIdx.x; i < visible; i += blockDim.x) out[i] = i;
    return;
  }
  const int groups = CeilDiv(visible, kScoreGroup);
  const uint32_t* maxima = scores.maxima + blockIdx.x * (scores.stride / kScoreGroup);
  auto* peaks = reinterpret_cast<uint32_t*>(lists + RoundUp(2 * k, 4));
  const int top_level = UsesPeaks(groups, k) ? 2 : ShouldNarrow(visible, k) ? 1 : 0;
  if (top_level == 2) FindPeaks(maxima, groups, peaks);
#pragma unroll 1
  for (int level = top_level; level >= 0; --level) {
    const uint32_t* source = level == 2   ? peaks
                             : level == 1 ? maxima
                                          : scores.entries + blockIdx.x * scores.stride;
    int count = level == 2 ? CeilDiv(groups, kScoreGroup) : level == 1 ? groups : visible;
    const int32_t* chosen = level == top_level ? nullptr : lists + level * k;
    if (chosen != nullptr) {  // Only the last group can be short.
      count = (k - 1) * kScoreGroup + min(kScoreGroup, count - chosen[k - 1] * kScoreGroup);
    }
    int32_t* best = level == 0 ? out : lists + (level - 1) * k;
    const auto first_key = [&](int i) { return (chosen != nullptr ? chosen[i] : i) * kScoreGroup; };
    SelectBest(
        bins, count, k, [&](int i) { return source + first_key(i); },
        [&](int rank, int i) { best[rank] = first_key(i / kScoreGroup) + i % kScoreGroup; });
    __syncthreads();
  }
}

static_assert(kCandidateBlock == kScoreGroup, "a block's best score is among the maxima");

__global__ void __launch_bounds__(kMaxBlockThreads)
    ChooseCandidatesKernel(const int32_t* positions, PagedCache keys, Scores scores,
                           Tensor candidates) {
  __shared__ uint32_t bins[kRadixBins];
  BeginKernel();
  const int groups = CeilDiv(keys.VisibleEntries(positions[blockIdx.x]), kScoreGroup);
  const int count = candidates.cols;
  if (groups <= count) return;
  int32_t* out = candidates.Row<int32_t>(blockIdx.x);
  if (threadIdx.x == 0) out[count - 1] = groups - 1;
  const uint32_t* maxima = scores.maxima + blockIdx.x * (scores.stride / kScoreGroup);
  SelectBest(
      bins, groups - 1, count - 1, [&](int i) { return maxima + i * kScoreGroup; },
      [&](int rank, int group) { out[rank] = group; });
}

// One thread for each row and group. The groups that are not candidates get the lowest key.
__global__ void KeepToCandidatesKernel(const int32_t* positions, PagedCache keys, Scores scores,
                                       Tensor candidates) {
  BeginKernel();
  const int groups = CeilDiv(keys.VisibleEntries(positions[blockIdx.x]), kScoreGroup);
  const int group = blockIdx.y * kBulkThreads + threadIdx.x;
  if (groups <= candidates.cols || group >= groups) return;
  const int32_t* listed = candidates.Row<int32_t>(blockIdx.x);
  int low = 0;
  for (int high = candidates.cols - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (listed[middle] < group) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (listed[low] == group) return;
  const int64_t first = blockIdx.x * scores.stride + group * kScoreGroup;
  auto* entries = reinterpret_cast<uint4*>(scores.entries + first);
  entries[0] = entries[1] = uint4{};
  scores.maxima[first / kScoreGroup] = 0;
}

}  // namespace

void UseCandidates(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                   const Scores& scores) {
  const int groups = CeilDiv(args.keys.VisibleEntries(batch.position_limit - 1), kScoreGroup);
  if (args.candidate_use == CandidateUse::kNone || groups <= args.candidates.cols) return;
  if (args.candidate_use == CandidateUse::kChoose) {
    stream.Launch(ChooseCandidatesKernel, {dim3(batch.num_tokens), kMaxBlockThreads},
                  batch.positions, args.keys, scores, args.candidates);
  } else {
    stream.Launch(KeepToCandidatesKernel,
                  {dim3(batch.num_tokens, CeilDiv(groups, kBulkThreads)), kBulkThreads},
                  batch.positions, args.keys, scores, args.candidates);
  }
}

void SelectBestScores(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                      const Scores& scores) {
  const int k = args.selection.cols;
  const int groups = CeilDiv(args.keys.VisibleEntries(batch.position_limit - 1), kScoreGroup);
  const bool peaks = UsesPeaks(std::min(groups, kMaxPeaks * kScoreGroup), k);
  const int threads = batch.num_tokens <= 2 * stream.num_sms() ? kMaxBlockThreads : kBulkThreads;
  stream.Launch(TopKKernel,
                {.grid = dim3(batch.num_tokens),
                 .block = dim3(threads),
                 .shared_bytes = sizeof(int32_t) * (peaks ? RoundUp(2 * k, 4) + kMaxPeaks : k),
                 .stage = OpStage::kTopK},
                batch.positions, args.keys, scores, args.selection);
}

}  // namespace hadal::gpu
