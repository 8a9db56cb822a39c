// The header of a GGUF file: its keys and its list of tensors. Every count is checked against the
// size of the file before it is believed, so time and memory grow with the header's real bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/keys.h"
#include "checkpoint/safetensors.h"

namespace hadal {

inline constexpr std::string_view kGgufMagic = "GGUF";

// Published headers have up to 8 MB, 70 keys, 1,400 tensors and arrays of 280,000 items.
inline constexpr int64_t kMaxGgufHeaderBytes = int64_t{128} << 20;
inline constexpr int64_t kMaxGgufKeys = 1 << 16;
inline constexpr int64_t kMaxGgufTensors = 1 << 16;  // Of a file, and of all a model's parts.
inline constexpr int64_t kMaxGgufItems = 1 << 22;
inline constexpr int64_t kMaxGgufNameBytes = 256;  // Of a key or a tensor.

struct GgufEntry {
  std::string_view name;
  Shape shape;  // Outermost first, as in safetensors. Every extent is positive.
  uint32_t type = 0;
  uint64_t offset = 0;  // From the start of the data.
};

// It borrows the bytes that it was parsed from.
struct GgufHeader {
  GgufKeys keys;
  std::vector<GgufEntry> entries;
  int64_t alignment = 0;
  int64_t data_offset = 0;  // Past the end of a file that has no tensors and no padding.
};

// `bytes` is the whole of the file `name`. Throws Error.
GgufHeader ParseGgufHeader(std::string_view bytes, const std::string& name);

// Whether a file of `file_bytes` that opens with `start` can be judged by that much.
bool HoldsGgufHeader(std::string_view start, int64_t file_bytes);

}  // namespace hadal
