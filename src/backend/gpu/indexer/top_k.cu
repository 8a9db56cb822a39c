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

// A thread's consecutive keys. Those past the end read as 0, and so lose to all others.
template <int kGroups>
struct KeyRun {
  static constexpr int kSize = kGroups * kScoreGroup;

  // group_at(i) points at keys i * kScoreGroup onwards.
  template <typename GroupAt>
  __device__ void Load(int first, int count, GroupAt group_at) {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      uint4 four = {};
      if (first + i < count) {
        four = *reinterpret_cast<const uint4*>(group_at(first / kScoreGroup + i / kScoreGroup) +
                                               i % kScoreGroup);
      }
      keys[i] = four.x, keys[i + 1] = four.y, keys[i + 2] = four.z, keys[i + 3] = four.w;
    }
    if (first + kSize <= count) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) keys[i] = first + i < count ? keys[i] : 0;
  }

  // A bit for each key that passes the test.
  template <typename Test>
  __device__ uint32_t Mask(Test test) const {
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) mask |= test(keys[i]) ? 1U << i : 0;
    return mask;
  }

  uint32_t keys[kSize];
};

// Calls emit(rank, index) for the k best of `count` keys, ranked by ascending index. Keys that the
// block's registers can hold are loaded only once.
template <int kThreads, int kGroups, typename GroupAt, typename Emit>
__device__ void SelectBest(uint32_t (&bins)[kRadixBins], int count, int k, GroupAt group_at,
                           Emit emit) {
  using Run = KeyRun<kGroups>;
  constexpr int kChunk = kThreads * Run::kSize;
  const int own = threadIdx.x * Run::kSize;
  Run run;
  const auto each_chunk = [&](auto use) {
#pragma unroll 1
    for (int first = 0; first < count; first += kChunk) {
      if (count > kChunk) run.Load(first + own, count, group_at);
      use(first + own);
    }
  };
  if (count <= kChunk) run.Load(own, count, group_at);
  const auto visit = [&](auto add) {
    each_chunk([&](int first) {
      if (first >= count) return;
#pragma unroll
      for (const uint32_t key : run.keys) add(key, 1);
    });
  };
  const Cut<uint32_t> cut = FindCut<kThreads>(bins, visit, [&](uint32_t) { return k; });

  uint32_t better = 0;  // In earlier chunks.
  uint32_t tied = 0;
  each_chunk([&](int first) {
    uint32_t chosen = run.Mask([&](uint32_t key) { return key > cut.key; });
    uint32_t ties = run.Mask([&](uint32_t key) { return key == cut.key; });
    static_assert(kChunk < 1 << 16);
    const Scan<uint32_t> scan = BlockScan<uint32_t>(__popc(chosen) | __popc(ties) << 16);
    uint32_t earlier_ties = tied + (scan.before >> 16);
    uint32_t rank = better + (scan.before & 0xffff) + min(earlier_ties, cut.quota);
    for (; ties != 0 && earlier_ties++ < cut.quota; ties &= ties - 1) chosen |= ties & -ties;
    for (; chosen != 0; chosen &= chosen - 1) emit(rank++, first + __ffs(chosen) - 1);
    better += scan.total & 0xffff;
    tied += scan.total >> 16;
  });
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

template <int kThreads, int kGroups>
__global__ void __launch_bounds__(kThreads)
    TopKKernel(const int32_t* positions, PagedCache keys, Scores scores, Tensor selection) {
  __shared__ __align__(16) uint32_t bins[kRadixBins];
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
    SelectBest<kThreads, kGroups>(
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
  SelectBest<kMaxBlockThreads, 2>(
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
  const bool few_rows = batch.num_tokens <= 2 * stream.num_sms();
  const int threads = few_rows ? kMaxBlockThreads : kBulkThreads;
  // A level has up to 2k groups, and it pays to hold them all in registers.
  const auto kernel = !few_rows                  ? TopKKernel<kBulkThreads, 2>
                      : 2 * k > kMaxBlockThreads ? TopKKernel<kMaxBlockThreads, 2>
                                                 : TopKKernel<kMaxBlockThreads, 1>;
  stream.Launch(kernel,
                {.grid = dim3(batch.num_tokens),
                 .block = dim3(threads),
                 .shared_bytes = sizeof(int32_t) * (peaks ? RoundUp(2 * k, 4) + kMaxPeaks : k),
                 .stage = OpStage::kTopK},
                batch.positions, args.keys, scores, args.selection);
}

}  // namespace hadal::gpu
