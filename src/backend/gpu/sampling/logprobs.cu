// The log-probability of each row's target, and of its likeliest tokens.
#include "backend/gpu/ops.h"
#include "backend/gpu/sampling/candidate.cuh"

namespace hadal::gpu {
namespace {

constexpr int kThreads = kMaxBlockThreads;

// One block per row. Each thread keeps the best of its own tokens. When that one is listed, the
// thread's whole warp looks for its next best, so the row is read only twice.
__global__ void __launch_bounds__(kThreads) LogprobsKernel(LogprobsArgs args) {
  BeginKernel();
  const int row = blockIdx.x;
  const int vocabulary = args.logits.cols;
  const float* logits = args.logits.Row<float>(row);
  Candidate own = kNoCandidate;
  ForEachLogit(logits, threadIdx.x, vocabulary, kThreads,
               [&](int token, float logit) { own = max(own, MakeCandidate(logit, token)); });
  const float peak = ValueOf(BlockMax(own));
  float mass = 0;
  ForEachLogit(logits, threadIdx.x, vocabulary, kThreads,
               [&](int, float logit) { mass += __expf(logit - peak); });
  const float log_mass = logf(BlockSum(mass));
  if (threadIdx.x == 0) args.target_logprobs[row] = logits[args.targets[row]] - peak - log_mass;

  for (int rank = 0; rank < args.top_tokens.cols; ++rank) {
    const Candidate best = BlockMax(own);
    const int owner = static_cast<uint32_t>(TokenOf(best)) % kThreads;
    if (owner / kWarpSize != WarpIndex()) continue;
    Candidate next = kNoCandidate;
    ForEachLogit(logits, owner + LaneIndex() * kThreads, vocabulary, kWarpSize * kThreads,
                 [&](int token, float logit) {
                   const Candidate candidate = MakeCandidate(logit, token);
                   if (candidate < best) next = max(next, candidate);
                 });
    next = WarpMax(next);
    if (threadIdx.x != owner) continue;
    own = next;
    args.top_tokens.Row<int32_t>(row)[rank] = TokenOf(best);
    args.top_logprobs.Row<float>(row)[rank] = ValueOf(best) - peak - log_mass;
  }
}

}  // namespace

void Logprobs(Stream& stream, const LogprobsArgs& args) {
  stream.Launch(LogprobsKernel, {dim3(args.logits.rows), kThreads}, args);
}

}  // namespace hadal::gpu
