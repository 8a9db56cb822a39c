// The GPU's version of each op of Backend. Activations are BF16.
#pragma once

#include "backend/attention_ops.h"
#include "backend/dense_ops.h"
#include "backend/engram_ops.h"
#include "backend/gpu/core/stream.h"
#include "backend/sampling_ops.h"

namespace hadal::gpu {

struct RowMailbox;

// rows/
void RmsNorm(Stream& stream, const RmsNormArgs& args);
void CopyRows(Stream& stream, const CopyRowsArgs& args);
void AddBlocks(Stream& stream, const AddBlocksArgs& args);
void HyperConnect(Stream& stream, const HyperConnectArgs& args);
void RequestNgrams(Stream& stream, const Batch& batch, const LookUpNgramsArgs& args,
                   const RowMailbox& mailbox);
void TakeNgramRows(Stream& stream, const RowMailbox& mailbox, const Tensor& out);
void AddMemory(Stream& stream, const AddMemoryArgs& args);
// Rounds each kLatentDim values of `x` like a kWindowFp8 entry, in place.
void RoundHeads(Stream& stream, const Tensor& x);

// gemm/
void Embed(Stream& stream, const EmbedArgs& args);
void Linear(Stream& stream, const LinearArgs& args);
void FeedForward(Stream& stream, const FeedForwardArgs& args);

// attention/
void GqaAttention(Stream& stream, const Batch& batch, const GqaAttentionArgs& args);
void MlaAttention(Stream& stream, const Batch& batch, const MlaAttentionArgs& args);
void WindowAttention(Stream& stream, const Batch& batch, const WindowAttentionArgs& args);

// indexer/
void StoreIndexKeys(Stream& stream, const Batch& batch, const StoreIndexKeysArgs& args);
void Compress(Stream& stream, const Batch& batch, const CompressArgs& args);
void SelectEntries(Stream& stream, const Batch& batch, const SelectEntriesArgs& args);

// sampling/
void Sample(Stream& stream, const SampleArgs& args);
void ArgMax(Stream& stream, const ArgMaxArgs& args);
void Logprobs(Stream& stream, const LogprobsArgs& args);
void BuildRows(Stream& stream, const BuildRowsArgs& args);
void Accept(Stream& stream, const AcceptArgs& args);

}  // namespace hadal::gpu
