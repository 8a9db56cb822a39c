#include "checkpoint/metadata.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "checkpoint/gguf/config.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/gguf/tokenizer.h"
#include "checkpoint/shards.h"

namespace hadal {
namespace {

// Of a config, a template or a Python encoder.
constexpr int64_t kMaxSmallTextBytes = 4 << 20;

}  // namespace

ModelMetadata::ModelMetadata(std::filesystem::path path) : path_(std::move(path)) {
  if (const auto first_part = FindGguf(path_)) gguf_ = std::make_shared<GgufModel>(*first_part);
}

bool ModelMetadata::Has(std::string_view file) const {
  if (std::error_code error; !gguf_) return std::filesystem::exists(PathOf(file), error);
  if (file == kConfigFile || file == kGenerationConfigFile) return true;
  return (file == kTokenizerFile || file == kTokenizerConfigFile) &&
         HasGgufTokenizer(gguf_->main.keys());
}

std::string ModelMetadata::Text(std::string_view file) const {
  return gguf_ ? Json(file).dump() : ReadTextFile(PathOf(file), kMaxSmallTextBytes);
}

nlohmann::json ModelMetadata::Json(std::string_view file) const {
  if (!gguf_) return ReadJsonFile(PathOf(file));
  if (!Has(file)) {
    Fail(ErrorCode::kNotFound, "{}: has nothing that stands for {}", PathOf(file).string(), file);
  }
  if (file == kConfigFile) return ConfigOfGguf(*gguf_);
  const GgufKeys& keys = gguf_->main.keys();
  if (file == kGenerationConfigFile) return GenerationConfigOfGguf(keys);
  return file == kTokenizerFile ? TokenizerOfGguf(keys) : TokenizerConfigOfGguf(keys);
}

nlohmann::json ModelMetadata::JsonIfAny(std::string_view file) const {
  return Has(file) ? Json(file) : nlohmann::json::object();
}

std::filesystem::path ModelMetadata::PathOf(std::string_view file) const {
  if (gguf_) return gguf_->main.path();
  std::error_code error;
  const bool is_config = std::filesystem::exists(path_, error)
                             ? !std::filesystem::is_directory(path_, error)
                             : path_.extension() == ".json";
  if (!is_config) return path_ / file;
  if (file == kConfigFile) return path_;
  const std::string stem = path_.filename() == kConfigFile ? "" : path_.stem().string() + ".";
  return path_.parent_path() / (stem + std::string(file));
}

std::vector<std::string> ModelMetadata::Notes() const {
  if (!gguf_) return {};
  std::vector<std::string> notes = gguf_->notes;
  if (const std::vector<std::string> keys = UnreadGgufKeys(*gguf_); !keys.empty()) {
    const auto listed = std::span(keys).first(std::min<size_t>(keys.size(), 20));
    notes.push_back(fmt::format("Hadal does not know {} of the file's keys, and ignores them: {}",
                                keys.size(), fmt::join(listed, ", ")));
  }
  return notes;
}

}  // namespace hadal
