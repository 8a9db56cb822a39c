// One model's part of the Hugging Face cache:
//
//   models--OWNER--NAME/blobs/ETAG             a file's contents, with ".incomplete" until whole
//   models--OWNER--NAME/snapshots/COMMIT/FILE  a link to a blob
//   models--OWNER--NAME/refs/REVISION          the commit that a branch or tag last named
//   .locks/models--OWNER--NAME/ETAG.lock       held by whoever writes that blob
//
// Any thread or process may use it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "base/file.h"
#include "checkpoint/hub_client.h"

namespace hadal {

class HubCache {
 public:
  HubCache(const std::filesystem::path& cache_folder, const std::string& model);

  std::filesystem::path Snapshot(const std::string& commit) const;
  std::optional<std::filesystem::path> FindSnapshot(const std::string& revision) const;
  void SetRevision(const std::string& revision, const std::string& commit) const;

  int64_t MissingBytes(const HubFile& file) const;
  void RequireSpace(int64_t bytes) const;

  // Puts `file` in its snapshot. Unless its blob is there, `complete` is called to append the rest
  // to what earlier tries left.
  void Add(const HubFile& file, const std::function<void(File& partial)>& complete) const;

 private:
  std::filesystem::path Blob(const HubFile& file) const;
  std::filesystem::path PartialBlob(const HubFile& file) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_folder_;
};

}  // namespace hadal
