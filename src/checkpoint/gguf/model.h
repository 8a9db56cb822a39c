// The GGUF files of one model: its parts, and the drafter, vision tower and Engram tables that lie
// near it. Only their headers are read. Any thread may read it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"

namespace hadal {

inline constexpr int kMaxGgufParts = 1024;

// The first part of the GGUF model that `path` names: as one of its files, or as a folder that
// has no safetensors. Nothing if it names none. Throws for a folder of several.
std::optional<std::filesystem::path> FindGguf(const std::filesystem::path& path);

// Called before a file is opened, so that its header can be fetched only then.
using GgufPreparer = std::function<void(const std::filesystem::path&)>;

// The parts that share one set of keys.
struct GgufSet {
  std::vector<std::unique_ptr<GgufFile>> files;
  std::map<std::string_view, GgufTensor> tensors;

  const GgufKeys& keys() const { return files.front()->keys(); }
  const std::filesystem::path& path() const { return files.front()->path(); }
  std::string architecture() const { return keys().Text("general.architecture"); }
  const GgufTensor* Find(std::string_view name) const;
  // Without the MTP layers that `block_count` may include.
  int64_t BackboneLayers() const;
};

struct GgufModel {
  // Throws Error, which names the file that is missing or at fault.
  explicit GgufModel(const std::filesystem::path& first_part, const GgufPreparer& prepare = {});

  std::vector<const GgufFile*> AllFiles() const;

  GgufSet main;
  std::optional<GgufSet> drafter;
  std::optional<GgufSet> vision;
  // For the user: the files that were taken besides the model's own, and those passed over.
  std::vector<std::string> notes;
};

}  // namespace hadal
