// One safetensors file, mapped into memory. Any thread may read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor.h"
#include "checkpoint/mapped_file.h"

namespace hadal {

inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;  // The format's own limit.

using Shape = std::vector<int64_t>;

// Borrows `bytes`, which need not be aligned.
struct StoredTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  std::span<const std::byte> bytes;

  int64_t num_elements() const { return std::ssize(bytes) / ElementBytes(dtype); }

  void RequireShape(const Shape& expected) const;
  void RequireFloats() const;  // Throws unless the type is F32, BF16 or F16.

  // Every element, converted. They throw kInvalidArgument if the type is of the other kind.
  std::vector<float> ToFloats() const;
  // Also throws for a value outside [0, limit).
  std::vector<int32_t> ToIndices(int32_t limit) const;
};

// As safetensors headers spell it, such as "F8_E4M3".
std::string_view DTypeName(DType dtype);
bool IsFloat(DType dtype);  // F32, BF16 or F16.
std::string FormatShape(const Shape& shape);

class SafetensorsFile : public MappedFile {
 public:
  // Reads only the header. Throws unless the tensors fill the rest of the file exactly.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::vector<StoredTensor>& tensors() const { return tensors_; }

 private:
  std::vector<StoredTensor> tensors_;
};

}  // namespace hadal
