// What fetching a model needs whatever its format: one revision of a Hub repository, and folders
// that stand in for files which have not been downloaded.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/client.h"

namespace hadal {

struct HubRepository {
  // Borrows the options, and asks the Hub nothing.
  HubRepository(std::string id, const HubOptions& hub_options);

  // Asks the Hub for the files, unless that is forbidden. With a copy to fall back on, it waits
  // for nothing and cannot fail.
  void List(bool is_cached);

  // For when the Hub is not asked, so that nothing can be fetched again.
  void RequireSoundLinks(const std::filesystem::path& snapshot,
                         const std::vector<std::string>& names, const std::string& tag = {}) const;

  std::string model;  // OWNER/NAME
  const HubOptions& options;
  HubCache cache;
  std::optional<HubClient> client;
  std::optional<HubRevision> listing;  // Nothing if only the cache is used.
};

// A temporary folder that looks like a snapshot. Its file system, unlike the cache's, can be
// counted on to have sparse files.
class StandInFolder {
 public:
  StandInFolder();
  StandInFolder(const StandInFolder&) = delete;
  StandInFolder& operator=(const StandInFolder&) = delete;
  ~StandInFolder();

  const std::filesystem::path& path() const { return path_; }

  // Runs `action`. Its errors name the model in place of this folder.
  void As(const std::string& model, const std::function<void()>& action) const;

 private:
  std::filesystem::path root_;
  std::filesystem::path path_;
};

}  // namespace hadal
