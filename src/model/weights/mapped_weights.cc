#include "model/weights/mapped_weights.h"

#include <algorithm>
#include <deque>
#include <future>

#include "base/error.h"

namespace hadal {
namespace {

// Page faults on one thread keep a disk busy with one small read at a time. So each of the next few
// groups of a matrix, such as its experts, is faulted in by a thread of its own.
constexpr int kGroupsReadAhead = 8;
constexpr int64_t kMinBytesToReadAhead = 1 << 20;

std::future<void> ReadAhead(const StoredMatrix& rows) {
  constexpr int64_t kPageBytes = 4096;
  const int64_t bytes = rows.rows * rows.row_stride_bytes;
  if (bytes < kMinBytesToReadAhead) return {};
  return std::async(std::launch::async | std::launch::deferred, [values = rows.values, bytes] {
    const volatile std::byte* pages = values;
    for (int64_t at = 0; at < bytes; at += kPageBytes) [[maybe_unused]]
      const std::byte seen = pages[at];
  });
}

FileMatrix InFiles(const StoredMatrix& matrix, const MatrixPart& part,
                   const std::vector<const MappedFile*>& files) {
  FileMatrix placed = {.matrix = matrix};
  const auto locate = [&](const std::byte*& address, int& file, int64_t& offset) {
    if (address == nullptr) return;
    for (file = 0; file < std::ssize(files); ++file) {
      const std::optional<int64_t> found = files[file]->OffsetOf(address);
      if (!found) continue;
      offset = *found;
      address = nullptr;
      return;
    }
    Fail(ErrorCode::kUnsupported, "{}: experts in {} need scales, unless all fit the device",
         part.module, TraitsOf(matrix.format).name);
  };
  locate(placed.matrix.values, placed.values_file, placed.values_offset);
  locate(placed.matrix.scales, placed.scales_file, placed.scales_offset);
  return placed;
}

}  // namespace

std::vector<std::filesystem::path> MappedWeights::Files() const {
  std::vector<std::filesystem::path> paths;
  for (const MappedFile* file : Mappings()) paths.push_back(file->path());
  return paths;
}

void MappedWeights::Load(const MatrixWeight& weight, Backend& backend) {
  const MatrixShape& shape = weight.matrix.shape;
  std::deque<std::future<void>> reads;  // Dropping one waits for it.
  for (int group = 0, ahead = 0; group < shape.groups; ++group) {
    while (ahead < std::min(group + kGroupsReadAhead, shape.groups)) {
      reads.push_back(ReadAhead(RowsOf(weight.parts[ahead++], shape.rows)));
    }
    const StoredMatrix rows = RowsOf(weight.parts[group], shape.rows);
    backend.LoadMatrix(weight.matrix, group, rows.Cols(weight.parts[group].first_col, shape.cols));
    reads.pop_front();
    Release(rows);
  }
}

void MappedWeights::LocateExperts(std::span<const FfnWeights> weights,
                                  const std::filesystem::path& /*folder*/, ExpertStoreSpec& spec) {
  const std::vector<const MappedFile*> files = Mappings();
  spec.files = Files();
  for (size_t layer = 0; layer < weights.size(); ++layer) {
    auto& sources = spec.layers[layer].sources;
    sources.resize(spec.layers[layer].num_experts());
    for (size_t group = 0; group < sources.size(); ++group) {
      std::ranges::transform(
          weights[layer], sources[group].begin(), [&](const MatrixWeight& weight) {
            const MatrixPart& part = weight.parts[group];
            const MatrixShape& shape = weight.matrix.shape;
            return InFiles(RowsOf(part, shape.rows).Cols(part.first_col, shape.cols), part, files);
          });
    }
  }
}

}  // namespace hadal
