#include "text/grammar/schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "text/scan.h"
#include "text/utf8.h"

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;  // Properties are generated in the schema's order.
using rule::Rule;

constexpr std::array kAnnotations = {"$comment", "default", "description", "examples", "title"};
constexpr std::array kUnenforceable = {
    "$dynamicRef",      "contains", "dependencies", "dependentRequired",
    "dependentSchemas", "if",       "not",          "uniqueItems"};
// Keywords that hold a schema or a list of them, and those that hold schemas by name.
constexpr std::array kSubschemas = {"additionalProperties",
                                    "allOf",
                                    "anyOf",
                                    "items",
                                    "prefixItems",
                                    "propertyNames",
                                    "unevaluatedItems",
                                    "unevaluatedProperties"};
constexpr std::array kNamedSubschemas = {"$defs", "definitions", "patternProperties", "properties"};
// XGrammar reads nothing that stands beside one of these.
constexpr std::array kCombinators = {"$ref", "allOf", "anyOf"};

// The type that each keyword is about.
constexpr std::pair<const char*, const char*> kTypedKeywords[] = {
    {"properties", "object"},
    {"required", "object"},
    {"additionalProperties", "object"},
    {"patternProperties", "object"},
    {"propertyNames", "object"},
    {"minProperties", "object"},
    {"maxProperties", "object"},
    {"items", "array"},
    {"prefixItems", "array"},
    {"minItems", "array"},
    {"maxItems", "array"},
    {"pattern", "string"},
    {"minLength", "string"},
    {"maxLength", "string"},
    {"minimum", "number"},
    {"maximum", "number"},
    {"exclusiveMinimum", "number"},
    {"exclusiveMaximum", "number"},
    {"multipleOf", "number"}};

bool Lists(const Json& list, const Json& value) {
  return list.is_array() && std::find(list.begin(), list.end(), value) != list.end();
}

void SetDefault(Json& node, const std::string& key, Json value) {
  if (!node.contains(key)) node[key] = std::move(value);
}

template <typename Test>
void EraseIf(Json& object, Test test) {
  for (auto member = object.begin(); member != object.end();) {
    member = test(member.key(), *member) ? object.erase(member) : std::next(member);
  }
}

bool HasType(const Json& node, const char* type) {
  return node.contains("type") && (node["type"] == type || Lists(node["type"], type));
}

// XGrammar keeps a pattern inside a JSON string only if it is written in printable ASCII.
std::string AsciiPattern(std::string_view pattern) {
  rule::CheckSize("a pattern", pattern.size(), kMaxPatternBytes);
  std::string ascii;
  bool escaped = false;
  while (!pattern.empty()) {
    const char32_t code_point = TakeCodePoint(pattern);
    if (code_point >= ' ' && code_point <= '~') {
      ascii += static_cast<char>(code_point);
    } else {
      ascii += fmt::format("{}u{{{:x}}}", escaped ? "" : "\\", uint32_t{code_point});
    }
    escaped = !escaped && code_point == '\\';
  }
  return ascii;
}

// A schema, rewritten so that all that XGrammar generates from it is valid.
class Schema {
 public:
  // `type` is the one that the root must have, or null.
  Schema(const SchemaText& text, const char* type) : strict_(text.strict) {
    rule::CheckSize("the schema", text.json.size(), kMaxSchemaBytes);
    ParseJson(text.json, "the schema");  // For its messages and its limit on nesting.
    root_ = Json::parse(text.json);
    if (type != nullptr) {
      if (root_ == true) root_ = Json::object();
      if (!root_.is_object() || (root_.contains("type") && !HasType(root_, type) &&
                                 AsciiLower(root_["type"].get<std::string>()) != type)) {
        Fail(ErrorCode::kInvalidArgument, "the schema must be of type {}", type);
      }
      root_["type"] = type;
    }
    Prepare(root_);
  }

  const Json& root() const { return root_; }

  // A part of the schema, with all that it may refer to.
  std::string Standalone(const Json& node) const {
    std::string text = node.dump();
    if (!Contains(text, R"("$ref")")) return text;
    return fmt::format(R"({{"anyOf":[{}],"{}":{}}})", text, kRootName, root_.dump());
  }

  const Json& Target(const std::string& reference) const {
    return root_.at(Json::json_pointer(reference.substr(kRootReference.size())));
  }

  void CannotEnforce(std::string_view what) const {
    if (!strict_) return;
    Fail(ErrorCode::kInvalidArgument,
         "the schema's {} cannot be enforced; remove it, or set strict to false", what);
  }

 private:
  static constexpr std::string_view kRootName = "root";
  static constexpr std::string_view kRootReference = "#/root";

  void Prepare(Json& node) {
    if (node.is_boolean()) return;
    if (!node.is_object()) {
      Fail(ErrorCode::kInvalidArgument, "a schema is an object or a boolean, not {:.40}",
           node.dump());
    }
    DropIdleKeywords(node);
    PrepareReference(node);
    PrepareCombinators(node);
    RewriteLegalOddities(node);
    PrepareType(node);
    if (node.contains("pattern"))
      node["pattern"] = AsciiPattern(node["pattern"].get<std::string>());
    for (auto& [keyword, value] : node.items()) {
      const bool named = std::ranges::count(kNamedSubschemas, keyword) > 0;
      if (!named && std::ranges::count(kSubschemas, keyword) == 0) continue;
      if (named || value.is_array()) {
        for (Json& member : value) Prepare(member);
      } else {
        Prepare(value);
      }
    }
  }

  void DropIdleKeywords(Json& node) const {
    for (const char* keyword : kAnnotations) node.erase(keyword);
    EraseIf(node, [](const std::string& keyword, const Json& value) {
      return value.is_null() && keyword != "const";
    });
    for (const char* keyword : kUnenforceable) {
      if (node.contains(keyword) && node[keyword] != false) CannotEnforce(keyword);
    }
  }

  void PrepareReference(Json& node) const {
    if (!node.contains("$ref")) return;
    const std::string reference = node["$ref"];
    if (reference == "#" || reference.starts_with("#/")) {
      node["$ref"] = std::string(kRootReference) + reference.substr(1);
    } else {
      CannotEnforce(fmt::format("$ref to {:.80}", reference));
      node.erase("$ref");
    }
  }

  void PrepareCombinators(Json& node) const {
    if (node.contains("oneOf")) {
      if (node.contains("anyOf")) CannotEnforce("anyOf beside oneOf");
      Json branches = std::move(node["oneOf"]);
      node.erase("oneOf");
      node["anyOf"] = std::move(branches);
    }
    if (node.contains("allOf") && node["allOf"].size() > 1) {
      CannotEnforce("allOf with several parts");
      node["allOf"] = Json::array({node["allOf"].front()});
    }
    for (const char* combinator : kCombinators) {
      if (!node.contains(combinator)) continue;
      for (const auto& [keyword, type] : kTypedKeywords) {
        if (node.contains(keyword)) CannotEnforce(fmt::format("{} beside {}", combinator, keyword));
      }
      if (node.contains("properties") || node.contains("items")) {
        node.erase(combinator);
      } else if (node.contains("type") && node[combinator].is_array()) {
        const Json type = node["type"];
        for (Json& branch : node[combinator]) {
          if (branch.is_object()) SetDefault(branch, "type", type);
        }
      }
    }
  }

  // XGrammar refuses draft 7's tuples, and properties that must be absent.
  static void RewriteLegalOddities(Json& node) {
    if (node.contains("items") && node["items"].is_array()) {
      Json tuple = std::exchange(node["items"], node.value("additionalItems", Json(false)));
      node["prefixItems"] = std::move(tuple);
    }
    if (!node.contains("properties")) return;
    EraseIf(node["properties"], [](const std::string&, const Json& part) { return part == false; });
  }

  static void PrepareType(Json& node) {
    for (const auto& [keyword, type] : kTypedKeywords) {
      if (node.contains(keyword)) SetDefault(node, "type", type);
    }
    if (!node.contains("type")) return;
    for (Json& type : node["type"]) type = AsciiLower(type.get<std::string>());
    if (std::ranges::any_of(kCombinators, [&](const char* key) { return node.contains(key); })) {
      return;
    }
    // XGrammar generates only the members that a schema lists.
    if (HasType(node, "array") && !node.contains("prefixItems")) SetDefault(node, "items", true);
    if (!HasType(node, "object")) return;
    if (!node.contains("properties") && !node.contains("patternProperties")) {
      SetDefault(node, "additionalProperties", true);
    }
    const Json unlisted = node.value("additionalProperties", Json(true));
    for (const std::string& name : node.value("required", std::vector<std::string>())) {
      SetDefault(node["properties"], name, unlisted == false ? Json(true) : unlisted);
    }
  }

  Json root_;
  bool strict_;
};

// In DSML each argument is a tag of its own, and a string is written bare.
class DsmlArguments {
 public:
  DsmlArguments(const Schema& schema, std::string_view mark) : schema_(schema), mark_(mark) {}

  Rule Arguments() {
    std::vector<Rule> options;
    for (const Json& object : Alternatives(schema_.root())) options.push_back(Parameters(object));
    return rule::AnyOf(options);
  }

 private:
  // References can loop, or multiply the alternatives at each level.
  static constexpr int kMaxAlternatives = 1024;

  // Schemas with one type or one value each, which together mean what `start` does.
  std::vector<Json> Alternatives(const Json& start) const {
    std::vector<Json> plain;
    std::vector<Json> pending = {start};
    for (int visits = 0; !pending.empty(); ++visits) {
      if (visits == kMaxAlternatives) {
        Fail(ErrorCode::kInvalidArgument, "a parameter has over {} alternatives", kMaxAlternatives);
      }
      Json node = std::move(pending.back());
      pending.pop_back();
      if (node.contains("$ref")) {
        pending.push_back(schema_.Target(node["$ref"]));
      } else if (node.contains("const") || node.contains("enum")) {
        const Json values = node.contains("const") ? Json::array({node["const"]}) : node["enum"];
        for (const Json& value : values) plain.push_back(Json::object({{"const", value}}));
      } else if (node.contains("anyOf") || node.contains("allOf")) {
        const Json& branches = node[node.contains("anyOf") ? "anyOf" : "allOf"];
        pending.insert(pending.end(), branches.begin(), branches.end());
      } else if (node.contains("type") && node["type"].is_array()) {
        for (const Json& type : node["type"]) pending.emplace_back(node)["type"] = type;
      } else if (node != false) {
        plain.push_back(node == true ? Json::object() : std::move(node));
      }
    }
    return plain;
  }

  Rule Parameters(const Json& object) {
    for (const char* keyword :
         {"const", "maxProperties", "minProperties", "patternProperties", "propertyNames"}) {
      if (object.contains(keyword)) schema_.CannotEnforce(fmt::format("top-level {}", keyword));
    }
    if (!object.contains("properties")) {
      const Json value = object.value("additionalProperties", Json(true));
      if (value == false) return rule::Sequence({});
      return rule::Repeated(Parameter(rule::Regex(R"([^"<>\n]+)"), value));
    }
    const Json required = object.value("required", Json::array());
    std::vector<Rule> parts;
    for (const auto& [name, value] : object["properties"].items()) {
      if (Contains(name, "\"")) {
        Fail(ErrorCode::kInvalidArgument, "a parameter's name cannot hold a quotation mark");
      }
      const Rule parameter = Parameter(rule::Literal(name), value);
      parts.push_back(Lists(required, name) ? parameter : rule::Optional(parameter));
    }
    return rule::Sequence(parts);
  }

  // The rule for each value includes the "<" of the closing tag.
  Rule Parameter(const Rule& name, const Json& value) {
    std::vector<Rule> strings;
    std::vector<Rule> others;
    for (const Json& option : Alternatives(value)) {
      if (option.contains("const")) {
        const Json& constant = option["const"];
        const std::string text =
            constant.is_string() ? constant.get<std::string>() : constant.dump();
        Add(rule::Literal(text + '<'), constant.is_string() ? strings : others);
        continue;
      }
      if (HasType(option, "string") || !option.contains("type")) Add(String(option), strings);
      if (!HasType(option, "string")) {
        Add(WithBracket(rule::Json(schema_.Standalone(option))), others);
      }
    }
    std::vector<Rule> forms;
    for (const auto& [flag, values] : {std::pair("true", &strings), std::pair("false", &others)}) {
      if (values->empty()) continue;
      forms.push_back(rule::Sequence(
          {rule::Literal(fmt::format(R"(" string="{}">)", flag)), rule::AnyOf(*values)}));
    }
    return rule::Sequence({rule::Literal(fmt::format("<{}parameter name=\"", mark_)), name,
                           rule::AnyOf(forms),
                           rule::Literal(fmt::format("/{}parameter>\n", mark_))});
  }

  static Rule WithBracket(const Rule& value) { return rule::Sequence({value, rule::Literal("<")}); }

  static Rule String(Json schema) {
    if (schema.contains("maxLength") && !schema.contains("pattern") && !schema.contains("format")) {
      return LimitedString(schema.value("minLength", int64_t{0}), schema["maxLength"]);
    }
    schema["type"] = "string";
    // With any format XGrammar matches characters. Without one it matches bytes, marks among them.
    SetDefault(schema, "format", "text");
    return WithBracket(rule::BareString(schema.dump()));
  }

  // XGrammar counts characters quickly only if none of them could be the one that follows. Its
  // budgets have no such need, but are slow near their end, which a short string always is.
  static Rule LimitedString(int64_t least, int64_t most) {
    constexpr int64_t kLongestCounted = 256;
    if (least < 0 || least > most) {
      Fail(ErrorCode::kInvalidArgument, "minLength must be from 0 to maxLength");
    }
    if (most <= kLongestCounted) {
      return rule::Ebnf(fmt::format(R"(root ::= [^<]{{{},{}}} "<")", least, most));
    }
    return rule::Ebnf(fmt::format("root ::= text \"<\"\ntext[max_chars={}] ::= [^]{{{}}} [^]*",
                                  std::min<int64_t>(most, INT32_MAX), least));
  }

  // Each value that refers to the schema carries a copy of it.
  void Add(Rule value, std::vector<Rule>& values) {
    bytes_ += value.size();
    rule::CheckSize("the grammar", bytes_, kMaxRuleBytes);
    values.push_back(std::move(value));
  }

  const Schema& schema_;
  std::string_view mark_;
  size_t bytes_ = 0;
};

template <typename Convert>
Rule ToRule(const SchemaText& text, const char* type, Convert convert) {
  try {
    return convert(Schema(text, type));
  } catch (const Json::exception& error) {
    std::string_view message = error.what();
    Take(message, message.find(' ') + 1);  // The library's number for the error.
    Fail(ErrorCode::kInvalidArgument, "the schema is malformed: {:.200}", message);
  }
}

Rule AsJson(const Schema& schema) { return rule::Json(schema.Standalone(schema.root())); }

}  // namespace

Rule JsonValueRule(const SchemaText& schema) { return ToRule(schema, nullptr, AsJson); }

Rule JsonArgumentsRule(const SchemaText& schema) { return ToRule(schema, "object", AsJson); }

Rule DsmlArgumentsRule(const SchemaText& schema, std::string_view mark) {
  return ToRule(schema, "object", [mark](const Schema& prepared) {
    return DsmlArguments(prepared, mark).Arguments();
  });
}

}  // namespace hadal
