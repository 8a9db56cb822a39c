// What describes a model, as the small files of a checkpoint's folder: config.json, tokenizer.json
// and the rest. A GGUF model has no such files, so they are made from its keys, and their readers
// serve both kinds. Opening one reads only headers. Any thread may use it.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

struct GgufModel;

inline constexpr std::string_view kGenerationConfigFile = "generation_config.json";
inline constexpr std::string_view kTokenizerFile = "tokenizer.json";
inline constexpr std::string_view kTokenizerConfigFile = "tokenizer_config.json";

class ModelMetadata {
 public:
  // `path` is a checkpoint's folder, a GGUF model as FindGguf takes it, or a lone config. NAME.json
  // stands for a whole checkpoint, and its other files are NAME.FILE. Throws Error.
  explicit ModelMetadata(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }

  bool Has(std::string_view file) const;
  // These throw kNotFound for a file that is not there.
  std::string Text(std::string_view file) const;
  nlohmann::json Json(std::string_view file) const;
  // An empty object for such a file.
  nlohmann::json JsonIfAny(std::string_view file) const;

  // Where a file is, or else the GGUF file that it is made from.
  std::filesystem::path PathOf(std::string_view file) const;

  // Null unless the model is in that format.
  const std::shared_ptr<const GgufModel>& gguf() const { return gguf_; }
  // What the user should know about the files that were found, in lines.
  std::vector<std::string> Notes() const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const GgufModel> gguf_;
};

}  // namespace hadal
