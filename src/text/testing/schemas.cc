#include "text/testing/schemas.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kLeaves = {
    R"({"type": "string", "description": "free"})",
    R"({"type": "string", "minLength": 2, "maxLength": 4})",
    R"({"type": "string", "pattern": "^id-[0-9]{2}$"})",
    R"({"type": "string", "format": "path"})",
    R"({"type": "integer", "minimum": -3, "maximum": 120})",
    R"({"minimum": 0.5, "maximum": 2})",
    R"({"type": "boolean"})",
    R"({"type": ["string", "null"]})",
    R"({"enum": ["a \"b\"", "007", 7, null, [1]]})",
    R"({"const": "é\n"})",
    R"({"type": "object", "required": ["k"]})",
    R"({"type": "object", "additionalProperties": {"type": "boolean"}})",
    R"({"type": "array", "minItems": 1})",
    R"({"type": "integer", "oneOf": [{"minimum": 90, "maximum": 99}, {"const": 1}]})",
    R"({"$ref": "#/$defs/list"})",
    R"({"$ref": "#/$defs/colour"})"};

constexpr const char* kDefinitions = R"({
  "colour": {"type": "string", "enum": ["red", "green"]},
  "list": {"type": "object", "properties": {"next": {"$ref": "#/$defs/list"}}}})";

Json RandomPart(std::mt19937_64& random, int depth);

Json RandomObject(std::mt19937_64& random, int depth) {
  Json schema = {{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
  for (const char* name : {"type", "größe", "arguments", "a b"}) {
    if (random() % 3 == 0) continue;
    schema["properties"][name] = RandomPart(random, depth + 1);
    if (random() % 3 > 0) schema["required"].push_back(name);
  }
  return schema;
}

Json RandomPart(std::mt19937_64& random, int depth) {
  switch (depth < 3 ? random() % 8 : 7) {
    case 0:
      return RandomObject(random, depth);
    case 1:
      return {{"type", "array"}, {"items", RandomPart(random, depth + 1)}, {"maxItems", 2}};
    case 2:
      return {{"anyOf", Json::array({RandomPart(random, depth + 1), RandomPart(random, 3)})}};
    default:
      return Json::parse(kLeaves[random() % kLeaves.size()]);
  }
}

class Validator {
 public:
  explicit Validator(const Json& root) : root_(root) {}

  bool Fits(const Json& value, const Json& schema) const {
    for (const auto& [keyword, argument] : schema.items()) {
      if (!Holds(value, keyword, argument)) return false;
    }
    return true;
  }

 private:
  bool Holds(const Json& value, const std::string& keyword, const Json& argument) const {
    const auto any = [&](auto test) { return std::any_of(argument.begin(), argument.end(), test); };
    if (keyword == "$ref") {
      return Fits(value, root_.at(Json::json_pointer(argument.get<std::string>().substr(1))));
    }
    if (keyword == "type") {
      return any([&](const Json& type) {
        return type == value.type_name() || (type == "integer" && value.is_number_integer());
      });
    }
    if (keyword == "const") return value == argument;
    if (keyword == "enum") return any([&](const Json& option) { return value == option; });
    if (keyword.ends_with("Of")) return any([&](const Json& part) { return Fits(value, part); });
    if (keyword == "minimum") return value >= argument;
    if (keyword == "maximum") return value <= argument;
    if (keyword == "minLength" || keyword == "minItems") return Length(value) >= argument;
    if (keyword == "maxLength" || keyword == "maxItems") return Length(value) <= argument;
    if (keyword == "pattern") {
      const std::string text = value;
      return text.size() == 5 && text.starts_with("id-") &&
             text.find_first_not_of("0123456789", 3) == std::string::npos;
    }
    if (keyword == "required") {
      return !any([&](const Json& name) { return !value.contains(name.get<std::string>()); });
    }
    for (const auto& [name, member] : value.items()) {
      if (keyword == "properties" && !Fits(member, argument.at(name))) return false;
      const bool of_each = keyword == "items" || keyword == "additionalProperties";
      if (of_each && !Fits(member, argument)) return false;
    }
    return true;
  }

  static Json Length(const Json& value) {
    if (!value.is_string()) return value.size();
    return std::ranges::count_if(value.get<std::string>(),
                                 [](char byte) { return (byte & 0xC0) != 0x80; });
  }

  const Json& root_;
};

}  // namespace

Json RandomSchema(std::mt19937_64& random) {
  Json schema = RandomObject(random, 0);
  schema["$defs"] = Json::parse(kDefinitions);
  return schema;
}

bool IsValid(const Json& value, const Json& schema) {
  return Validator(schema).Fits(value, schema);
}

}  // namespace hadal
