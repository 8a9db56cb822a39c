#include "checkpoint/gguf/header.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace hadal {
namespace {

constexpr int kMaxGgufRank = 4;
constexpr int64_t kMaxGgufAlignment = 1 << 30;
// The least that each can take: lengths, types and offsets.
constexpr int64_t kLeastKeyBytes = 13;
constexpr int64_t kLeastEntryBytes = 24;

class GgufHeaderParser {
 public:
  // `start` is some or all of a file of `file_bytes`.
  GgufHeaderParser(std::string_view start, int64_t file_bytes, std::string name)
      : start_(start), file_bytes_(file_bytes), name_(std::move(name)) {}

  // After an Error: whether it was only for lack of the rest of the file.
  bool needs_more() const { return needs_more_; }

  GgufHeader Parse() {
    ReadMagicAndVersion();
    const int64_t num_tensors = ReadCount("tensors", kLeastEntryBytes, kMaxGgufTensors);
    const int64_t num_keys = ReadCount("keys", kLeastKeyBytes, kMaxGgufKeys);
    GgufKeys::Map values;
    for (int64_t i = 0; i < num_keys; ++i) {
      const std::string_view key = ReadName("key");
      if (!values.emplace(key, ReadValue(key)).second) Reject(key, "this key is there twice");
    }
    GgufHeader header = {.keys = GgufKeys(name_, std::move(values))};
    for (int64_t i = 0; i < num_tensors; ++i) header.entries.push_back(ReadEntry());
    header.alignment = header.keys.Integer("general.alignment", 32);
    if (header.alignment > kMaxGgufAlignment ||
        !std::has_single_bit(static_cast<uint64_t>(std::max<int64_t>(header.alignment, 0)))) {
      Reject("general.alignment", fmt::format("is {}; expected a power of two", header.alignment));
    }
    header.data_offset = CeilDiv(at_, header.alignment) * header.alignment;
    return header;
  }

 private:
  [[noreturn]] void Reject(std::string_view what, std::string_view problem) const {
    Fail(ErrorCode::kInvalidArgument, "{}: {}: {}", name_, what, problem);
  }

  std::string_view Take(uint64_t count) {
    if (count > static_cast<uint64_t>(file_bytes_ - at_)) {
      Fail(ErrorCode::kInvalidArgument, "{}: is truncated inside its header; download it again",
           name_);
    }
    const int64_t end = at_ + static_cast<int64_t>(count);
    if (end > kMaxGgufHeaderBytes) {
      Fail(ErrorCode::kInvalidArgument, "{}: its header passes the limit of {} bytes", name_,
           kMaxGgufHeaderBytes);
    }
    needs_more_ = end > std::ssize(start_);
    if (needs_more_) Fail(ErrorCode::kNotFound, "{}: the rest of its header is not here", name_);
    return start_.substr(std::exchange(at_, end), count);
  }

  template <typename T>
  T Read() {
    T value;
    const std::string_view bytes = Take(sizeof(T));
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  void ReadMagicAndVersion() {
    RefuseLfsPointer(name_, start_);
    if (Take(kGgufMagic.size()) != kGgufMagic) {
      Fail(ErrorCode::kInvalidArgument, "{}: is not a GGUF file: it does not start with 'GGUF'",
           name_);
    }
    const auto version = Read<uint32_t>();
    if (version == 2 || version == 3) return;
    if (version == 2 << 24 || version == 3 << 24) {
      Fail(ErrorCode::kUnsupported, "{}: is big-endian; Hadal reads little-endian GGUF", name_);
    }
    Fail(ErrorCode::kUnsupported, "{}: is GGUF version {}; Hadal reads 2 and 3", name_, version);
  }

  // Of things that follow, and take at least `least_bytes` each.
  int64_t ReadCount(std::string_view what, int64_t least_bytes, int64_t limit) {
    const auto count = Read<uint64_t>();
    if (count > static_cast<uint64_t>((file_bytes_ - at_) / least_bytes)) {
      Fail(ErrorCode::kInvalidArgument,
           "{}: is truncated or damaged: it claims {} {}, in the {} bytes that are left; download "
           "it again",
           name_, count, what, file_bytes_ - at_);
    }
    if (count > static_cast<uint64_t>(limit)) {
      Fail(ErrorCode::kInvalidArgument, "{}: claims {} {}, and the limit is {}", name_, count, what,
           limit);
    }
    return static_cast<int64_t>(count);
  }

  std::string_view ReadName(std::string_view owner) {
    const int64_t start = at_;
    const std::string what = fmt::format("bytes in the name of a {}", owner);
    const std::string_view name = Take(ReadCount(what, 1, kMaxGgufNameBytes));
    if (name.empty() || !std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; })) {
      Fail(ErrorCode::kInvalidArgument,
           "{}: is damaged: the name of a {} at byte {} is not ASCII text; download it again",
           name_, owner, start);
    }
    return name;
  }

  GgufValue ReadValue(std::string_view key) {
    GgufValue value = {.type = Read<GgufValueType>()};
    value.is_array = value.type == GgufValueType::kArray;
    if (value.is_array) value.type = Read<GgufValueType>();
    const bool is_text = value.type == GgufValueType::kString;
    const int64_t item_bytes = is_text ? sizeof(uint64_t) : ValueBytes(value.type);
    if (value.type == GgufValueType::kArray) Reject(key, "arrays of arrays are not supported");
    if (item_bytes == 0) {
      Reject(key, fmt::format("has the unknown type {}", static_cast<uint32_t>(value.type)));
    }
    if (value.is_array) {
      value.count = ReadCount(fmt::format("items of {}", key), item_bytes, kMaxGgufItems);
    }
    const int64_t first = at_;
    if (is_text) {
      const std::string what = fmt::format("bytes in a string of {}", key);
      for (int64_t i = 0; i < value.count; ++i) Take(ReadCount(what, 1, kMaxGgufHeaderBytes));
    } else {
      Take(value.count * item_bytes);
    }
    value.bytes = start_.substr(first, at_ - first);
    return value;
  }

  GgufEntry ReadEntry() {
    GgufEntry entry = {.name = ReadName("tensor")};
    const auto rank = Read<uint32_t>();
    if (rank > kMaxGgufRank) {
      Reject(entry.name, fmt::format("has {} dimensions, and the limit is {}", rank, kMaxGgufRank));
    }
    entry.shape.resize(std::max(rank, 1U), 1);
    int64_t bytes = sizeof(int64_t);  // In the widest type.
    for (uint32_t i = rank; i-- > 0;) {
      entry.shape[i] = Read<int64_t>();
      if (entry.shape[i] < 1 || __builtin_mul_overflow(bytes, entry.shape[i], &bytes)) {
        Reject(entry.name,
               fmt::format("has the impossible extent {}", static_cast<uint64_t>(entry.shape[i])));
      }
    }
    entry.type = Read<uint32_t>();
    entry.offset = Read<uint64_t>();
    return entry;
  }

  std::string_view start_;
  int64_t file_bytes_;
  std::string name_;
  int64_t at_ = 0;
  bool needs_more_ = false;
};

}  // namespace

GgufHeader ParseGgufHeader(std::string_view bytes, const std::string& name) {
  return GgufHeaderParser(bytes, std::ssize(bytes), name).Parse();
}

bool HoldsGgufHeader(std::string_view start, int64_t file_bytes) {
  GgufHeaderParser parser(start, file_bytes, "");
  try {
    parser.Parse();
  } catch (const Error&) {
    return !parser.needs_more();
  }
  return true;
}

}  // namespace hadal
