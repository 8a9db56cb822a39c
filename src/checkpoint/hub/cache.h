// One model's part of the Hugging Face cache:
//
//   models--OWNER--NAME/blobs/HASH             a file's contents
//   models--OWNER--NAME/snapshots/COMMIT/FILE  a link to a blob
//   models--OWNER--NAME/refs/REVISION          the commit that a branch or tag last named
//   models--OWNER--NAME/.hadal/verified/HASH   the size and time at which the contents matched
//   models--OWNER--NAME/.hadal/replaced/FILE   a small file that did not match
//   models--OWNER--NAME/.hadal/snapshots/      GGUF headers, for runs with random weights
//   .locks/models--OWNER--NAME/HASH.lock       spares others the same download, where locks work
//
// Any thread, process or machine may use it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "checkpoint/hub/client.h"
#include "checkpoint/hub/partial_blob.h"

namespace hadal {

class HubCache {
 public:
  HubCache(HubOptions options, const std::string& model);

  const HubOptions& options() const { return options_; }
  std::filesystem::path Snapshot(const std::string& commit) const;
  std::filesystem::path StandIns(const std::string& commit) const;
  std::optional<std::filesystem::path> FindSnapshot(const std::string& revision) const;
  void SetRevision(const std::string& revision, const std::string& commit) const;

  // What a snapshot's link says of its file, with the size that it has on disk. Nothing if there
  // is no such link to a blob.
  std::optional<HubFile> DescribeLink(const std::string& commit, const std::string& name) const;
  // The copy of `file` that has its size, if there is one. It may still be damaged.
  std::optional<std::filesystem::path> FindCopy(const HubFile& file) const;
  // Whether IsSound would have to read the copy.
  bool IsUnchecked(const HubFile& file) const;
  // Whether the copy matches its hash. A match is remembered until the copy changes.
  bool IsSound(const HubFile& file, const std::function<void(int64_t bytes)>& on_read = {}) const;

  // Of a file that has no sound copy.
  int64_t MissingBytes(const HubFile& file) const;
  void RequireSpace(int64_t bytes) const;

  // Puts a sound copy of `file` in its snapshot. If there is none, `complete` is called to append
  // the rest to what earlier tries left, and called again if the result does not match the hash.
  void Add(const HubFile& file, const std::function<void(PartialBlob&)>& complete) const;

 private:
  std::filesystem::path Blob(const HubFile& file) const;
  std::filesystem::path Record(const HubFile& file) const;
  bool IsRecorded(const HubFile& file, const std::string& stamp) const;
  void Remember(const HubFile& file, const std::string& stamp) const;
  bool MatchesHash(const File& copy, const HubFile& file,
                   const std::function<void(int64_t)>& on_read = {}) const;
  void SetAside(const HubFile& file) const;
  void Fetch(const HubFile& file, const std::function<void(PartialBlob&)>& complete) const;
  void Link(const HubFile& file) const;

  HubOptions options_;
  std::filesystem::path folder_;
  std::filesystem::path locks_folder_;

  // Hashes with stamps, so that nothing is read twice even where no record can be written.
  mutable std::mutex mutex_;
  mutable std::set<std::string> sound_;
  mutable std::set<std::string> damaged_;
  mutable std::once_flag warned_of_records_;
};

}  // namespace hadal
