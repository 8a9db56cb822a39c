// The seam between the models and the hardware. One thread at a time uses a Backend.
//
// Copies and ops only enqueue, and run in order. They do not allocate, wait or read device values
// on the host, so a step can be captured as a graph. The one exception is
// FeedForwardArgs::may_wait. An op over no rows does nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "backend/attention_ops.h"
#include "backend/batch.h"
#include "backend/dense_ops.h"
#include "backend/engram_ops.h"
#include "backend/matrix.h"
#include "backend/page_order.h"
#include "backend/sampling_ops.h"

namespace hadal {

struct ExpertStoreSpec;
class VisionOps;

struct BackendInfo {
  std::string name;         // As --device spells it.
  std::string description;  // The chip, and the kernels chosen for it.
  DType activation_dtype = DType::kF32;
  // The format of a cache that is not packed. Every back end also takes kBf16 and the packed ones.
  CacheFormat plain_cache_format = CacheFormat::kF32;
  bool prefers_packed_cache = false;  // Round V3.2's and V4's caches as in training by default.
  bool asynchronous = false;          // Work runs beside the caller, and graphs pay.
  bool shares_host_memory = true;     // The device's memory and the host's are one.
  bool addresses_host_memory = true;  // It has MemoryKind::kMapped, and so an expert store.
  PageOrder page_order = PageOrder::kEntries;
};

enum class MemoryKind {
  kDevice,
  kStaging,  // Host memory that Copy can read and write while the caller goes on.
  kMapped,   // Host memory that can hold a Matrix.
};

using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A point in a back end's queue.
class Event {
 public:
  virtual ~Event() = default;
  virtual void Record() = 0;
  virtual void Wait() = 0;  // Until the work before the latest Record() is done.
  // Whether that work is done. Only a back end with something to do meanwhile returns early.
  virtual bool Poll() {
    Wait();
    return true;
  }
};

class Graph {
 public:
  virtual ~Graph() = default;
  virtual void Launch() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;

  // Memory.
  virtual size_t FreeBytes() const = 0;
  // Zeroed. Throws kOutOfMemory. Host back ends commit a page when it is first touched.
  virtual Buffer Allocate(size_t bytes, MemoryKind kind) = 0;
  // In any direction. Host memory other than kStaging may be used only as a source, and has been
  // read when the call returns, or as a destination followed by Synchronize().
  virtual void Copy(void* destination, const void* source, size_t bytes) = 0;
  virtual void Zero(void* destination, size_t bytes) = 0;
  // Bytes per second that a plain read of a large buffer reaches.
  virtual double MeasureReadBandwidth() = 0;

  // Weights. `stored` has the matrix's format and one group's shape, and has been read on return.
  virtual size_t MatrixBytes(const MatrixShape& shape) const = 0;
  virtual void LoadMatrix(const Matrix& matrix, int group, const StoredMatrix& stored) = 0;
  // Finite random values of mean 0 and about this deviation, made in place, for all groups.
  virtual void FillMatrix(const Matrix& matrix, uint64_t seed, float deviation) = 0;
  // Allocates the store's tiers and loads its experts. The back end must outlive it.
  virtual std::unique_ptr<ExpertStore> OpenExpertStore(const ExpertStoreSpec& spec) = 0;

  // Calls `step` with copies and ops doing nothing and no pointer followed. Returns the scratch
  // bytes that are enough for its ops, and for the same ops with fewer rows or a lower
  // position_limit.
  virtual size_t MeasureScratch(const std::function<void()>& step) = 0;
  virtual void ReserveScratch(size_t bytes) = 0;
  // The part of the reserved scratch that ops which need only `bytes` leave alone. May be empty.
  virtual std::span<std::byte> ScratchBeyond(size_t /*bytes*/) { return {}; }

  // Order.
  virtual void Synchronize() = 0;
  virtual std::unique_ptr<Event> CreateEvent() = 0;
  // Records what `step` enqueues without running it. A host back end keeps `step` and calls it at
  // each launch, so whatever it refers to must outlive the graph.
  virtual std::unique_ptr<Graph> Capture(std::function<void()> step) = 0;

  virtual void Embed(const EmbedArgs& args) = 0;
  virtual void RmsNorm(const RmsNormArgs& args) = 0;
  virtual void CopyRows(const CopyRowsArgs& args) = 0;
  virtual void AddBlocks(const AddBlocksArgs& args) = 0;
  virtual void Linear(const LinearArgs& args) = 0;
  virtual void FeedForward(const FeedForwardArgs& args) = 0;
  virtual void HyperConnect(const HyperConnectArgs& args) = 0;

  virtual void GqaAttention(const Batch& batch, const GqaAttentionArgs& args) = 0;
  virtual void MlaAttention(const Batch& batch, const MlaAttentionArgs& args) = 0;
  virtual void StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args) = 0;
  virtual void Compress(const Batch& batch, const CompressArgs& args) = 0;
  virtual void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) = 0;
  virtual void WindowAttention(const Batch& batch, const WindowAttentionArgs& args) = 0;

  // Each LookUpNgrams follows a RequestNgrams with the same arguments, and other ops may come
  // between them, while a device's rows are on their way. First comes room for one look-up's rows.
  virtual void ReserveNgramRows(int64_t /*rows*/, int /*width*/) {}
  virtual void RequestNgrams(const Batch& /*batch*/, const LookUpNgramsArgs& /*args*/) {}
  virtual void LookUpNgrams(const Batch& batch, const LookUpNgramsArgs& args) = 0;
  virtual void AddMemory(const AddMemoryArgs& args) = 0;

  virtual VisionOps& vision() = 0;

  virtual void Sample(const SampleArgs& args) = 0;
  virtual void ArgMax(const ArgMaxArgs& args) = 0;
  virtual void Logprobs(const LogprobsArgs& args) = 0;
  virtual void BuildRows(const BuildRowsArgs& args) = 0;
  virtual void Accept(const AcceptArgs& args) = 0;
};

}  // namespace hadal
