// A page or a snapshot in a file of its own, as docs/disk-cache.md lays it out. Any thread may call
// these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "cache/digest.h"
#include "cache/disk/private_file.h"

namespace hadal {

// Raise it when stored bytes come to mean something else. Each version has a folder of its own.
inline constexpr uint32_t kRecordVersion = 1;
inline constexpr int64_t kRecordHeaderBytes = 88;

enum class RecordKind : uint32_t { kPage = 1, kSnapshot = 2 };

struct Record {
  Digest key{};  // A snapshot has that of the page before it.
  RecordKind kind = RecordKind::kPage;

  std::string FileName() const;
};

bool IsRecordName(std::string_view name);

void WriteRecord(const std::filesystem::path& folder, const Record& record,
                 std::span<const std::byte> contents, FileTime used);

// Throws unless the file has just these many bytes of contents, and is sound. One that is not is
// deleted.
void ReadRecord(const std::filesystem::path& folder, const Record& record,
                std::span<std::byte> contents);

// Lets the disk begin on a file that will soon be read.
void PrefetchRecord(const std::filesystem::path& folder, const Record& record);

}  // namespace hadal
