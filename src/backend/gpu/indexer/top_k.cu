// The exact top k of each row of scores, by one block per row. Bound by the latency of its passes.
//
// The k best entries all lie in the k groups with the best maxima: for an entry elsewhere, each of
// those groups holds one that beats it, ties included. So a long row is settled by selecting among
// its maxima and then inside the chosen groups, without reading the other scores.
#include "backend/gpu/core/settled.cuh"
#include "backend/gpu/indexer/scores.cuh"

namespace hadal::gpu {
namespace {

constexpr int kBulkThreads = 256;  // With many rows, more blocks hide each other's barriers.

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

  // Each wave takes consecutive keys. The upper half of a tally counts ties with the cut.
  constexpr int kStep = kRun * kWaveSize;
  const int span = kStep * CeilDiv(count, kRun * blockDim.x);
  const int begin = WaveIndex() * span + kRun * LaneIndex();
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
    own += widen(tally_of(keys));
  }
  uint64_t passed = __shfl_sync(kAllLanes, BlockScan(own).before, 0);
#pragma unroll 2
  for (int first = begin; first < begin + span; first += kStep) {
    uint32_t keys[kRun];
    load(first, keys);
    const uint32_t tally = tally_of(keys);
    const uint32_t through = WavePrefixSum(tally);
    const uint64_t before = passed + widen(through - tally);
    passed += widen(__shfl_sync(kAllLanes, through, kWaveSize - 1));
    if (tally == 0) continue;
    uint32_t ties = before >> 32;
    uint32_t rank = static_cast<uint32_t>(before) + min(ties, cut.quota);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (keys[i] > cut.key || (keys[i] == cut.key && ties++ < cut.quota)) emit(rank++, first + i);
    }
  }
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    TopKKernel(const int32_t* positions, PagedCache keys, Scores scores, Tensor selection) {
  __shared__ uint32_t bins[kRadixBins];
  extern __shared__ int32_t best_groups[];  // [k]
  AdmitNextKernel();
  const int k = selection.cols;
  const int visible = keys.VisibleEntries(LoadSettled(positions + blockIdx.x));
  AwaitInputs();
  int32_t* out = selection.Row<int32_t>(blockIdx.x);
  if (visible <= k) {
    for (int i = threadIdx.x; i < visible; i += blockDim.x) out[i] = i;
    return;
  }
  const uint32_t* entries = scores.entries + blockIdx.x * scores.stride;
  const bool narrows = visible > 2 * kScoreGroup * k;
  if (narrows) {
    const uint32_t* maxima = scores.maxima + blockIdx.x * (scores.stride / kScoreGroup);
    SelectBest(
        bins, CeilDiv(visible, kScoreGroup), k, [&](int i) { return maxima + i * kScoreGroup; },
        [&](int rank, int group) { best_groups[rank] = group; });
    __syncthreads();
  }
  const auto first_entry = [&](int i) { return (narrows ? best_groups[i] : i) * kScoreGroup; };
  SelectBest(
      bins, narrows ? k * kScoreGroup : visible, k, [&](int i) { return entries + first_entry(i); },
      [&](int rank, int i) { out[rank] = first_entry(i / kScoreGroup) + i % kScoreGroup; });
}

}  // namespace

void SelectBestScores(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                      const Scores& scores) {
  const int threads = batch.num_tokens <= 2 * stream.num_sms() ? kMaxBlockThreads : kBulkThreads;
  stream.Launch(TopKKernel,
                {.grid = dim3(batch.num_tokens),
                 .block = dim3(threads),
                 .shared_bytes = args.selection.cols * sizeof(int32_t),
                 .stage = OpStage::kTopK},
                batch.positions, args.keys, scores, args.selection);
}

}  // namespace hadal::gpu
