#include "text/schema/references.h"

#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "text/scan.h"

namespace hadal {
namespace {

// `address` has no fragment.
std::string ResolveAddress(const std::string& base, const std::string& address) {
  constexpr size_t kLongestAddress = 1024;
  if (address.empty()) return base;
  if (base.size() + address.size() > kLongestAddress) {
    Fail(ErrorCode::kInvalidArgument, "an $id or $ref is over {} bytes", kLongestAddress);
  }
  if (address.find(':') < address.find('/')) return address;
  const size_t authority = base.find("//");
  const size_t path = authority == std::string::npos ? 0 : base.find('/', authority + 2);
  const std::filesystem::path folder = path == std::string::npos ? "/" : base.substr(path);
  return base.substr(0, path) + (folder.parent_path() / address).lexically_normal().string();
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded(Take(text, text.find('%')));
  while (ConsumePrefix(text, "%")) {
    const std::string_view digits = Take(text, 2);
    uint8_t byte = '%';
    std::from_chars(digits.data(), digits.data() + digits.size(), byte, 16);
    decoded.append(1, static_cast<char>(byte)).append(Take(text, text.find('%')));
  }
  return decoded;
}

std::string TextOrNothing(const nlohmann::ordered_json& node, const char* keyword) {
  const auto found = node.find(keyword);
  return found != node.end() && found->is_string() ? found->get<std::string>() : "";
}

}  // namespace

SchemaReferences::SchemaReferences(const nlohmann::ordered_json& root) {
  named_[""] = &root;
  Index(root, "");
}

void SchemaReferences::Index(const nlohmann::ordered_json& node, std::string base) {
  if (!node.is_structured()) return;
  if (const std::string id = TextOrNothing(node, "$id"); id.starts_with('#')) {
    named_.emplace(base + id, &node);
  } else if (!id.empty()) {
    base = ResolveAddress(base, id.substr(0, id.find('#')));
    named_.emplace(base, &node);
  }
  for (const char* keyword : {"$anchor", "$dynamicAnchor"}) {
    const std::string anchor = TextOrNothing(node, keyword);
    if (!anchor.empty()) named_.emplace(fmt::format("{}#{}", base, anchor), &node);
  }
  if (node.contains("$ref")) bases_[&node] = base;
  for (const auto& [keyword, value] : node.items()) {
    if (keyword == "properties" || keyword == "$defs" || keyword == "definitions") {
      for (const nlohmann::ordered_json& named : value) Index(named, base);
    } else if (keyword != "const" && keyword != "enum" && keyword != "default" &&
               keyword != "examples") {
      Index(value, base);
    }
  }
}

const nlohmann::ordered_json* SchemaReferences::Target(const nlohmann::ordered_json& node) const {
  const std::string reference = node.at("$ref");
  const auto base = bases_.find(&node);
  std::string_view fragment = reference;
  const std::string address = ResolveAddress(base == bases_.end() ? "" : base->second,
                                             std::string(Take(fragment, fragment.find('#'))));
  const auto document = named_.find(address);
  if (document == named_.end()) return nullptr;
  if (fragment.size() <= 1) return document->second;
  if (fragment.starts_with("#/")) {
    const nlohmann::ordered_json::json_pointer pointer(PercentDecoded(fragment.substr(1)));
    if (document->second->contains(pointer)) return &document->second->at(pointer);
  } else if (const auto anchor = named_.find(address + std::string(fragment));
             anchor != named_.end()) {
    return anchor->second;
  }
  Fail(ErrorCode::kInvalidArgument, "the schema has nothing at {:.80}", reference);
}

}  // namespace hadal
