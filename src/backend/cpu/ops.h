// The ops of the CPU back end. Each takes its temporaries from the context's scratch first, and
// returns at that point if the scratch is only being measured.
#pragma once

#include <algorithm>

#include "backend/attention_ops.h"
#include "backend/cpu/kernels.h"
#include "backend/host/scratch.h"
#include "backend/sampling_ops.h"
#include "backend/vision_ops.h"
#include "base/thread_pool.h"

namespace hadal::cpu {

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
  Scratch scratch;

  // An f32 matrix. Its stride avoids powers of two, which would put all rows in one cache set.
  Tensor TakeRows(int64_t rows, int64_t cols) {
    const int64_t stride = RoundUp(cols, 2 * kMaxLanes) + kMaxLanes;
    return {scratch.Take<float>(rows * stride), DType::kF32, rows, cols, stride};
  }
};

// Calls body(first, count) for consecutive parts of [0, total).
template <typename Body>
void ForEachChunk(int total, int chunk_size, const Body& body) {
  for (int first = 0; first < total; first += chunk_size) {
    body(first, std::min(chunk_size, total - first));
  }
}

void Embed(const EmbedArgs& args);
void Linear(Context context, const LinearArgs& args);
void FeedForward(Context context, const FeedForwardArgs& args);
void HyperConnect(Context context, const HyperConnectArgs& args);
void GqaAttention(Context context, const Batch& batch, const GqaAttentionArgs& args);
void MlaAttention(Context context, const Batch& batch, const MlaAttentionArgs& args);
void SelectEntries(Context context, const Batch& batch, const SelectEntriesArgs& args);
void WindowAttention(Context context, const Batch& batch, const WindowAttentionArgs& args);
void PatchAttention(Context context, const PatchAttentionArgs& args);
void Sample(Context context, const SampleArgs& args);

}  // namespace hadal::cpu
