// Makes the checkpoints that tests read.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <span>
#include <string>

#include "base/file.h"
#include "checkpoint/safetensors.h"

namespace hadal {

inline void WriteSafetensors(const std::filesystem::path& path,
                             std::span<const StoredTensor> tensors) {
  nlohmann::json header = nlohmann::json::object();
  std::string data;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", DTypeName(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  WriteFile(path,
            std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data);
}

}  // namespace hadal
