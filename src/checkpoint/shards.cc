#include "checkpoint/shards.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace hadal {
namespace {

bool IsTopLevelShard(std::string_view name) {
  // macOS leaves "._" companions in archives.
  return name.ends_with(".safetensors") && !name.starts_with('.') &&
         name.find('/') == std::string_view::npos;
}

std::vector<std::string> ReadShardIndex(const std::filesystem::path& path) {
  const nlohmann::json index = ReadJsonFile(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    Fail(ErrorCode::kInvalidArgument, "{}: 'weight_map' must map tensor names to files",
         path.string());
  }
  std::set<std::string> shards;
  for (const auto& [tensor, file] : map->items()) {
    if (!file.is_string() || !IsSafeFileName(file.get_ref<const std::string&>())) {
      Fail(ErrorCode::kInvalidArgument, "{}: {} must map to a file inside the model's folder",
           path.string(), tensor);
    }
    shards.insert(file.get<std::string>());
  }
  return {shards.begin(), shards.end()};
}

}  // namespace

std::vector<std::string> ListFolder(const std::filesystem::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename());
  }
  if (error) Fail(ErrorCode::kNotFound, "{}: cannot list it: {}", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

bool IsSafeFileName(std::string_view name) {
  const std::string framed = fmt::format("/{}/", name);
  return std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         framed.find("//") == std::string::npos && framed.find("/../") == std::string::npos &&
         framed.find("/./") == std::string::npos;
}

bool HasSafetensors(const std::vector<std::string>& files) {
  return std::ranges::any_of(files, IsTopLevelShard) ||
         std::ranges::count(files, kShardIndexFile) > 0;
}

void RefuseOtherContainers(std::string_view model, const std::vector<std::string>& files) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kContainers = {{
      {".onnx", "ONNX"},
      {".bin", "PyTorch pickle"},
      {".pt", "PyTorch pickle"},
      {".pth", "PyTorch pickle"},
  }};
  if (std::ranges::any_of(files, IsTopLevelShard)) return;
  for (const auto& [extension, container] : kContainers) {
    for (const std::string& file : files) {
      if (!file.ends_with(extension)) continue;
      Fail(ErrorCode::kUnsupported,
           "{}: its weights are in {} format ({}); Hadal reads safetensors and GGUF", model,
           container, file);
    }
  }
}

std::vector<std::string> ChooseShards(std::string_view model, const std::vector<std::string>& files,
                                      const std::filesystem::path& folder) {
  constexpr std::string_view kOnlyShard = "model.safetensors";
  if (std::ranges::count(files, kShardIndexFile) > 0) {
    return ReadShardIndex(folder / kShardIndexFile);
  }
  if (std::ranges::count(files, kOnlyShard) > 0) return {std::string(kOnlyShard)};
  RefuseOtherContainers(model, files);
  std::vector<std::string> shards;
  std::ranges::copy_if(files, std::back_inserter(shards), IsTopLevelShard);
  if (shards.empty()) {
    Fail(ErrorCode::kNotFound,
         "{}: has no .safetensors files; --load-format dummy runs it with random weights", model);
  }
  return shards;
}

}  // namespace hadal
