// A hash of the contents of a model's files, whatever their names. It is made beside the loading of
// the weights. A memo keeps each file's for as long as the file system says that the file has not
// been written, so only a model's first start reads it. Any thread may call this.
#pragma once

#include <chrono>
#include <filesystem>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "cache/digest.h"

namespace hadal {

class WeightsDigest {
 public:
  // The model opened its files at `opened`. The memo is a file in `memo_folder`.
  WeightsDigest(std::vector<std::filesystem::path> files,
                std::chrono::system_clock::time_point opened, std::filesystem::path memo_folder);

  // Nothing if it is not made within `patience`. It never is if a file cannot be read, or has
  // changed since it was opened; that is logged.
  std::optional<Digest> Get(std::chrono::milliseconds patience = {}) const;

 private:
  std::shared_future<std::optional<Digest>> result_;
  std::jthread thread_;
};

}  // namespace hadal
