// A blob that is being downloaded, in a file that no other writer uses. One thread owns it.
//
// The Python client's partial files may have holes, and on some network file systems a lock keeps
// out no other machine. So each writer has a file of its own, named HASH.hadal-HOST-RANDOM.part,
// and takes over an earlier one by renaming it, only once that one's writer has surely gone.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "base/file.h"

namespace hadal {

class PartialBlob {
 public:
  // Goes on from the longest abandoned file for `blob`, and removes the others.
  PartialBlob(const std::filesystem::path& blob, int64_t final_bytes);
  // Leaves what it has for a later try.
  ~PartialBlob();

  // The size at which a new PartialBlob would start.
  static int64_t ResumableBytes(const std::filesystem::path& blob, int64_t final_bytes);
  static void RemoveAbandoned(const std::filesystem::path& blob);

  const File& file() const { return file_; }
  int64_t size_bytes() const { return size_bytes_; }
  void Append(std::string_view bytes);

  // Either ends its use. Publish replaces the blob, or returns false if the file was taken over.
  bool Publish();
  void Discard();

 private:
  std::filesystem::path blob_;
  std::filesystem::path path_;
  File file_;
  int64_t size_bytes_;
};

}  // namespace hadal
