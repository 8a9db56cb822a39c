// One GGUF file, mapped into memory. Any thread may read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/header.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/stored_matrix.h"

namespace hadal {

// The types that are no WeightFormat of their own.
inline constexpr uint32_t kGgufI8 = 24;
inline constexpr uint32_t kGgufI32 = 26;
inline constexpr uint32_t kGgufI64 = 27;
inline constexpr uint32_t kGgufE4m3 = 43;
// Unsloth's Engram tables use the same number for blocks of an E8M0 scale and 32 E4M3 values.
inline constexpr uint32_t kGgufE4m3Blocks = UINT32_MAX;

// The values in a block, which never crosses a row; 1 in a format without blocks.
int GgufBlockCols(WeightFormat format);

// Borrows its file.
struct GgufTensor {
  const MappedFile* file = nullptr;
  std::string_view name;
  uint32_t type = 0;
  Shape shape;  // Outermost first.
  int64_t row_bytes = 0;
  std::span<const std::byte> bytes;

  int64_t cols() const { return shape.back(); }
  int64_t rows() const { return std::ssize(bytes) / row_bytes; }  // Over all outer dimensions.

  // All its rows. Throws unless the type is a format of weights.
  StoredMatrix AsMatrix() const;
  // Throws unless the type is I32 or I64.
  void RequireIntegers() const;
  std::vector<int64_t> ToIntegers() const;

  [[noreturn]] void Reject(std::string_view problem) const;  // Malformed.
  [[noreturn]] void Refuse(std::string_view problem) const;  // Unsupported.
};

class GgufFile : public MappedFile {
 public:
  // Reads the header. Its tensors are not judged yet, so a file that is only a neighbour of the
  // model can be looked at and passed over.
  explicit GgufFile(const std::filesystem::path& path);

  const GgufKeys& keys() const { return header_.keys; }
  const std::vector<GgufEntry>& entries() const { return header_.entries; }

  // Throws unless each has a type that Hadal reads, and lies in the file apart from the others.
  std::vector<GgufTensor> Tensors() const;

 private:
  GgufHeader header_;
};

}  // namespace hadal
