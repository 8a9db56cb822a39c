#include "backend/reference/reference_backend.h"

#include <vector>

#include "backend/host/host_backend.h"
#include "backend/host/host_matrix.h"
#include "backend/host/host_store.h"
#include "backend/reference/attention.h"
#include "backend/reference/dense.h"
#include "backend/reference/sampling.h"
#include "backend/reference/vision.h"

namespace hadal {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  ReferenceBackend()
      : HostBackend({.name = "reference", .description = "plain float32 on one thread"}, 1) {}

  void LoadMatrix(const Matrix& matrix, int group, const StoredMatrix& stored) override {
    const HostMatrix host(matrix);
    for (int row = 0; row < matrix.shape.rows; row += kPanelRows) {
      host.LoadPanel(group, row, stored, PanelOrder::kByRow);
    }
  }

  std::unique_ptr<ExpertStore> OpenExpertStore(const ExpertStoreSpec& spec) override {
    return std::make_unique<HostStore>(
        *this, spec, [](const Matrix& target, int first_row, const StoredMatrix& rows) {
          HostMatrix(target).LoadRows(first_row, rows, PanelOrder::kByRow);
        });
  }

  void Embed(const EmbedArgs& args) override {
    if (!measuring()) reference::Embed(args);
  }
  void Linear(const LinearArgs& args) override {
    if (!measuring()) reference::Linear(args);
  }
  void FeedForward(const FeedForwardArgs& args) override {
    if (!measuring()) reference::FeedForward(args);
  }
  void HyperConnect(const HyperConnectArgs& args) override {
    if (!measuring()) reference::HyperConnect(args);
  }
  void GqaAttention(const Batch& batch, const GqaAttentionArgs& args) override {
    if (!measuring()) reference::GqaAttention(batch, args);
  }
  void MlaAttention(const Batch& batch, const MlaAttentionArgs& args) override {
    if (!measuring()) reference::MlaAttention(batch, args);
  }
  void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) override {
    if (!measuring()) reference::SelectEntries(batch, args);
  }
  void WindowAttention(const Batch& batch, const WindowAttentionArgs& args) override {
    if (!measuring()) reference::WindowAttention(batch, args);
  }
  void PatchAttention(const PatchAttentionArgs& args) override {
    if (!measuring()) reference::PatchAttention(args);
  }
  void Sample(const SampleArgs& args) override {
    if (measuring()) return;
    std::vector<float> work(2 * args.logits.cols);
    for (int64_t row = 0; row < args.logits.rows; ++row) reference::SampleRow(args, row, work);
  }
};

}  // namespace

std::unique_ptr<Backend> CreateReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace hadal
