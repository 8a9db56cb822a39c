// Makes the GGUF files that tests read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/file.h"
#include "checkpoint/gguf/file.h"

namespace hadal {

template <typename T>
std::string BytesOfValues(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

struct GgufDraft {
  struct Tensor {
    Shape shape;  // Outermost first.
    std::string bytes;
    uint32_t type = 0;
  };

  // Whole numbers become I64 and the others F32. An array has the type of its first item.
  nlohmann::json keys = nlohmann::json::object();
  std::map<std::string, Tensor> tensors;

  std::string Bytes() const {
    std::string header = "GGUF";
    Put<uint32_t>(3, header);
    Put<uint64_t>(tensors.size(), header);
    Put<uint64_t>(keys.size(), header);
    for (const auto& [key, value] : keys.items()) {
      PutValue(key, header);
      Put(TypeOf(value), header);
      PutValue(value, header);
    }
    const size_t alignment = keys.value("general.alignment", 32);
    const auto pad = [&](std::string& bytes) { bytes.append(-bytes.size() % alignment, '\0'); };
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      PutValue(name, header);
      Put<uint32_t>(tensor.shape.size(), header);
      for (size_t axis = tensor.shape.size(); axis-- > 0;) Put(tensor.shape[axis], header);
      Put(tensor.type, header);
      pad(data);
      Put<uint64_t>(data.size(), header);
      data += tensor.bytes;
    }
    if (!tensors.empty()) pad(header);
    return header + data;
  }

  std::filesystem::path Write(const std::filesystem::path& path) const {
    WriteFile(path, Bytes());
    return path;
  }

  // The first has the keys and no tensor, and the others take the tensors in turn.
  std::vector<GgufDraft> Split(int count) const {
    std::vector<GgufDraft> parts(count);
    parts.front().keys = keys;
    for (int i = 0; i < count; ++i) {
      parts[i].keys.update(
          {{"split.no", i}, {"split.count", count}, {"split.tensors.count", tensors.size()}});
    }
    int next = 0;
    for (const auto& tensor : tensors) parts[1 + next++ % (count - 1)].tensors.insert(tensor);
    return parts;
  }

 private:
  template <typename T>
  static void Put(T value, std::string& out) {
    out += BytesOfValues(std::vector<T>{value});
  }

  static GgufValueType TypeOf(const nlohmann::json& value) {
    if (value.is_array()) return GgufValueType::kArray;
    if (value.is_string()) return GgufValueType::kString;
    if (value.is_boolean()) return GgufValueType::kBool;
    return value.is_number_float() ? GgufValueType::kF32 : GgufValueType::kI64;
  }

  static void PutValue(const nlohmann::json& value, std::string& out) {
    if (value.is_array()) {
      Put(TypeOf(value.empty() ? nlohmann::json(0) : value.front()), out);
      Put<uint64_t>(value.size(), out);
      for (const nlohmann::json& item : value) PutValue(item, out);
    } else if (value.is_string()) {
      Put<uint64_t>(value.get_ref<const std::string&>().size(), out);
      out += value.get_ref<const std::string&>();
    } else if (value.is_boolean()) {
      Put<uint8_t>(value.get<bool>() ? 1 : 0, out);
    } else if (value.is_number_float()) {
      Put(value.get<float>(), out);
    } else {
      Put(value.get<int64_t>(), out);
    }
  }
};

}  // namespace hadal
