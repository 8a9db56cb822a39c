// Parts: the shard index; the header of a.safetensors; the whole of b.safetensors.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/shards.h"
#include "fuzz/input.h"

namespace hadal {
namespace {

constexpr size_t kMaxDataBytes = 4096;

// A file of any other size would be refused for that alone.
size_t DataBytesOf(std::string_view header) {
  size_t end = 0;
  AllowRefusal([&] {
    const nlohmann::json::json_pointer place("/data_offsets/1");
    for (const nlohmann::json& entry : ParseJson(header, "the header")) {
      if (entry.contains(place) && entry[place].is_number_unsigned()) {
        end = std::max(end, entry[place].get<size_t>());
      }
    }
  });
  return std::min(end, kMaxDataBytes);
}

std::string WithLengthAndData(std::string_view header) {
  const uint64_t length = header.size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  return file.append(header).append(DataBytesOf(header), '\0');
}

void ReadAsMatrix(Checkpoint& checkpoint, const StoredTensor& tensor) {
  if (tensor.shape.size() != 2 || tensor.bytes.empty()) return;
  const bool packed = tensor.dtype == DType::kI8 || tensor.dtype == DType::kU8;
  const StoredMatrix matrix =
      checkpoint.GetMatrix(tensor.name, tensor.shape[0], tensor.shape[1] * (packed ? 2 : 1));
  std::vector<float> values(matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row) matrix.DecodeRow(row, values.data());
  checkpoint.Release(matrix);
}

void ReadTensor(Checkpoint& checkpoint, const StoredTensor& tensor) {
  double count = 1;
  for (const int64_t extent : tensor.shape) count *= extent;
  HADAL_CHECK(count * ElementBytes(tensor.dtype) == tensor.bytes.size(), "{}", tensor.name);
  AllowRefusal([&] { tensor.ToFloats(); });
  AllowRefusal([&] { tensor.ToIndices(100); });
  AllowRefusal([&] { ReadAsMatrix(checkpoint, tensor); });
}

}  // namespace

void Fuzz(FuzzInput input) {
  const auto& folder = PlaceFiles({{kShardIndexFile, input.Part()},
                                   {"a.safetensors", WithLengthAndData(input.Part())},
                                   {"b.safetensors", input.Rest()}});
  Checkpoint checkpoint(folder);
  for (const std::string& shard : ChooseShards("model", ListFolder(folder), folder)) {
    const SafetensorsFile file(folder / shard);
    for (const StoredTensor& listed : file.tensors()) {
      ReadTensor(checkpoint, *checkpoint.Find(listed.name));
    }
  }
  checkpoint.CheckAllUsed();
}

}  // namespace hadal
