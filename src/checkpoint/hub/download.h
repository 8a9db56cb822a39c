// Brings files of one commit from the Hub into the cache, several at a time, with progress in the
// log. What a failed or interrupted download received is kept for the next.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/client.h"

namespace hadal {

// Hashes the copies in the cache that have not been, and returns the files that have no sound one.
std::vector<HubFile> FindUnsound(const HubCache& cache, const std::vector<HubFile>& files);

// Borrows the client and the cache.
class HubDownload {
 public:
  // Asks the Hub about the files that the snapshot has no link for.
  HubDownload(const HubClient& client, const HubCache& cache, std::string commit,
              const std::vector<std::string>& names);

  // Hashes the copies that are there. Until then, one of the right size counts as present.
  void CheckCopies();
  bool IsComplete() const { return missing_.empty(); }
  int64_t MissingBytes() const;

  // Puts each file in `folder`: a link to its copy, or else a sparse file of the right size that
  // holds only the header. It replaces what is there.
  void WriteStandIns(const std::filesystem::path& folder) const;

  // Leaves a sound copy of each file in the snapshot.
  void Run() const;

 private:
  const HubClient& client_;
  const HubCache& cache_;
  std::string commit_;
  std::vector<HubFile> present_;
  std::vector<HubFile> missing_;
};

}  // namespace hadal
