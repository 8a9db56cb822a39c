// What the reference and CPU back ends share: memory, order, and the ops that are too cheap to need
// a faster form. Everything runs before its call returns.
#pragma once

#include <utility>

#include "backend/backend.h"
#include "backend/host/scratch.h"
#include "backend/vision_ops.h"
#include "base/thread_pool.h"

namespace hadal {

class HostBackend : public Backend, public VisionOps {
 public:
  const BackendInfo& info() const final { return info_; }

  size_t FreeBytes() const final;
  Buffer Allocate(size_t bytes, MemoryKind kind) final;
  void Copy(void* destination, const void* source, size_t bytes) final;
  void Zero(void* destination, size_t bytes) final;
  double MeasureReadBandwidth() final;

  size_t MatrixBytes(const MatrixShape& shape) const final;
  void FillMatrix(const Matrix& matrix, uint64_t seed, float deviation) final;

  size_t MeasureScratch(const std::function<void()>& step) final;
  void ReserveScratch(size_t bytes) final;

  void Synchronize() final {}
  std::unique_ptr<Event> CreateEvent() final;
  std::unique_ptr<Graph> Capture(std::function<void()> step) final;

  void RmsNorm(const RmsNormArgs& args) final;
  void CopyRows(const CopyRowsArgs& args) final;
  void AddBlocks(const AddBlocksArgs& args) final;
  void StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args) final;
  void Compress(const Batch& batch, const CompressArgs& args) final;
  void LookUpNgrams(const Batch& batch, const LookUpNgramsArgs& args) final;
  void AddMemory(const AddMemoryArgs& args) final;
  void ArgMax(const ArgMaxArgs& args) final;
  void Logprobs(const LogprobsArgs& args) final;
  void BuildRows(const BuildRowsArgs& args) final;
  void Accept(const AcceptArgs& args) final;

  VisionOps& vision() final { return *this; }
  void EmbedPatches(const EmbedPatchesArgs& args) final;
  void GatherCells(const GatherCellsArgs& args) final;
  void Gelu(const Tensor& x) final;

 protected:
  HostBackend(BackendInfo info, int num_threads) : info_(std::move(info)), pool_(num_threads) {}

  bool measuring() const { return measuring_; }
  Scratch NewScratch();
  ThreadPool& pool() { return pool_; }

 private:
  BackendInfo info_;
  ThreadPool pool_;
  Buffer scratch_;
  size_t scratch_bytes_ = 0;
  bool measuring_ = false;
  size_t measured_bytes_ = 0;
};

}  // namespace hadal
