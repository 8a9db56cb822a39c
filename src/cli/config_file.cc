#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"

namespace hadal {
namespace {

constexpr int64_t kMaxConfigBytes = 1 << 20;
// With aliases, a short file can stand for a value of any size, or for one that holds itself.
constexpr int kMaxConfigDepth = 32;
constexpr int64_t kBytesOfEachNode = 64;

class ConfigReader {
 public:
  explicit ConfigReader(std::string name) : name_(std::move(name)) {}

  std::vector<FlagUse> Read(const std::string& text) {
    std::vector<FlagUse> uses;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (document.IsNull()) continue;
      if (!document.IsMap()) Refuse(document, "expected lines such as 'port: 8000'");
      for (const auto& entry : document) {
        const std::string key = TextOf(entry.first);
        FlagUse use = {.name = key.starts_with('-') ? key : "--" + key};
        if (entry.second.IsSequence()) {
          for (const YAML::Node& item : entry.second) use.values.push_back(ValueOf(item));
        } else if (!entry.second.IsNull()) {
          use.values.push_back(ValueOf(entry.second));
        }
        uses.push_back(std::move(use));
      }
    }
    return uses;
  }

 private:
  [[noreturn]] void Refuse(const YAML::Node& node, std::string_view problem) const {
    Fail(ErrorCode::kInvalidArgument, "{}: line {}: {}", name_, node.Mark().line + 1, problem);
  }

  void Charge(const YAML::Node& node, int64_t bytes) {
    bytes_left_ -= bytes;
    if (bytes_left_ < 0) Refuse(node, "the values are too large");
  }

  std::string TextOf(const YAML::Node& node) {
    if (!node.IsScalar()) Refuse(node, "expected a word or a number");
    Charge(node, kBytesOfEachNode + std::ssize(node.Scalar()));
    return node.Scalar();
  }

  std::string ValueOf(const YAML::Node& node) {
    return node.IsMap() ? Dump(JsonOf(node, 0)) : TextOf(node);
  }

  Json JsonOf(const YAML::Node& node, int depth) {
    if (depth > kMaxConfigDepth) Refuse(node, "a value is nested too deeply");
    Charge(node, kBytesOfEachNode);
    if (node.IsNull()) return nullptr;
    const bool is_quoted = node.Tag() == "!";
    if (node.IsScalar()) return is_quoted ? Json(TextOf(node)) : JsonOfWord(TextOf(node));
    Json json = node.IsMap() ? Json::object() : Json::array();
    for (const auto& item : node) {
      if (node.IsMap()) {
        json[TextOf(item.first)] = JsonOf(item.second, depth + 1);
      } else {
        json.push_back(JsonOf(item, depth + 1));
      }
    }
    return json;
  }

  std::string name_;
  int64_t bytes_left_ = 2 * kMaxConfigBytes;
};

}  // namespace

std::vector<FlagUse> ReadConfigFile(const std::filesystem::path& path) {
  try {
    return ConfigReader(path.string()).Read(ReadTextFile(path, kMaxConfigBytes));
  } catch (const YAML::Exception& error) {
    Fail(ErrorCode::kInvalidArgument, "{}: line {}: is not valid YAML: {}", path.string(),
         error.mark.line + 1, error.msg);
  }
}

Json JsonOfWord(const std::string& word) {
  const std::string lower = AsciiLower(word);
  if (lower == "true" || lower == "false") return lower == "true";
  try {
    return ParseClientJson(word, "the value");
  } catch (const Error&) {
    char* end = nullptr;
    const double number = std::strtod(word.c_str(), &end);  // Such as ".6".
    return !word.empty() && *end == '\0' && std::isfinite(number) ? Json(number) : Json(word);
  }
}

}  // namespace hadal
