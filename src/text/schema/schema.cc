#include "text/schema/schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/ascii.h"
#include "base/json.h"
#include "text/grammar/rules.h"
#include "text/schema/numbers.h"
#include "text/schema/pattern.h"

namespace hadal {
namespace {

// References can loop, or multiply the alternatives at each level.
constexpr int kMaxIndirections = 256;
constexpr size_t kMaxAlternatives = 4096;
constexpr size_t kMaxKeywords = 64;  // Of one schema, whose keywords are searched one by one.

constexpr std::array kUnenforceableKeywords = {
    "$dynamicRef",       "$recursiveRef",    "contains", "dependencies",
    "dependentRequired", "dependentSchemas", "if",       "uniqueItems"};

constexpr std::pair<std::string_view, unsigned> kTypeNames[] = {
    {"null", json_type::kNull},       {"boolean", json_type::kBoolean},
    {"integer", json_type::kInteger}, {"number", json_type::kNumber},
    {"string", json_type::kString},   {"array", json_type::kArray},
    {"object", json_type::kObject}};

std::unique_ptr<const SchemaNode> ParseSchema(std::string_view text, Allowance& allowance) {
  rule::CheckSize("the schema", text.size(), kMaxSchemaBytes);
  allowance.Spend(4 * text.size());
  ParseJson(text, "the schema");  // For its messages and its limit on nesting.
  return std::make_unique<const SchemaNode>(SchemaNode::parse(text));
}

unsigned AllowedTypes(const SchemaNode& node) {
  const SchemaNode* names = FindKeyword(node, "type");
  if (names == nullptr) return json_type::kAny;
  unsigned types = 0;
  for (const SchemaNode& entry : *names) {
    const std::string name = AsciiLower(entry.get<std::string>());
    const auto* known = std::ranges::find(kTypeNames, name, [](auto pair) { return pair.first; });
    if (known == std::end(kTypeNames)) {
      Fail(ErrorCode::kInvalidArgument, "the schema has the unknown type \"{:.40}\"", name);
    }
    types |= known->second;
  }
  return types;
}

// The order of an object's members does not count.
bool IsSameValue(const SchemaNode& one, const SchemaNode& other) {
  if (&one == &other) return true;
  if (!one.is_structured() || one.type() != other.type()) return one == other;
  if (one.size() != other.size()) return false;
  if (one.is_array()) return std::equal(one.begin(), one.end(), other.begin(), IsSameValue);
  return std::ranges::all_of(one.get_ref<const SchemaNode::object_t&>(), [&](const auto& member) {
    return other.contains(member.first) && IsSameValue(member.second, other.at(member.first));
  });
}

// In draft 4, a bound is made exclusive by a flag beside it.
std::vector<std::pair<Relation, const SchemaNode*>> BoundsOf(const ValueShape& shape) {
  std::vector<std::pair<Relation, const SchemaNode*>> bounds;
  for (const ValueShape::Facet& facet : shape.facets) {
    for (const bool upper : {false, true}) {
      const SchemaNode* plain = FindKeyword(*facet.node, upper ? "maximum" : "minimum");
      const SchemaNode* strict =
          FindKeyword(*facet.node, upper ? "exclusiveMaximum" : "exclusiveMinimum");
      if (strict != nullptr && strict->is_boolean()) strict = *strict == true ? plain : nullptr;
      if (plain != nullptr) {
        bounds.emplace_back(upper ? Relation::kAtMost : Relation::kAtLeast, plain);
      }
      if (strict != nullptr) {
        bounds.emplace_back(upper ? Relation::kBelow : Relation::kAbove, strict);
      }
    }
  }
  return bounds;
}

std::vector<std::string> PatternsOf(const ValueShape& shape) {
  std::vector<std::string> patterns;
  for (const SchemaNode* pattern : shape.All("pattern")) patterns.push_back(*pattern);
  for (const SchemaNode* format : shape.All("format")) {
    if (const auto pattern = FormatPattern(format->get<std::string>())) {
      patterns.emplace_back(*pattern);
    }
  }
  return patterns;
}

}  // namespace

Schema::Schema(const SchemaText& text, Allowance& allowance)
    : root_(ParseSchema(text.json, allowance)),
      strict_(text.strict),
      allowance_(allowance),
      references_(*root_) {}

Schema::~Schema() = default;

void Schema::CannotEnforce(std::string_view what) const {
  if (!strict_) return;
  Fail(ErrorCode::kInvalidArgument,
       "the schema's {} cannot be enforced; remove it, or set strict to false", what);
}

std::vector<ValueShape> Schema::Shapes(const Conjunction& schemas) {
  std::vector<ValueShape> shapes(1);
  for (const SchemaNode* node : schemas) shapes = Narrow(std::move(shapes), *node, 0);
  return shapes;
}

std::vector<ValueShape> Schema::Narrow(std::vector<ValueShape> shapes, const SchemaNode& node,
                                       int depth) {
  if (node.is_boolean()) return node == true ? std::move(shapes) : std::vector<ValueShape>();
  if (!node.is_object()) {
    Fail(ErrorCode::kInvalidArgument, "a schema is an object or a boolean, not {:.40}",
         node.dump());
  }
  if (depth > kMaxIndirections) Fail(ErrorCode::kInvalidArgument, "the schema's references loop");
  if (node.size() > kMaxKeywords) {
    Fail(ErrorCode::kInvalidArgument, "a schema has over {} keywords", kMaxKeywords);
  }
  size_t weight = 32;
  for (const SchemaNode& value : node) weight += 2 + value.size();
  bool inexact = false;
  for (const char* keyword : kUnenforceableKeywords) {
    const SchemaNode* value = FindKeyword(node, keyword);
    if (value == nullptr || (*value == false && keyword == std::string_view("uniqueItems")))
      continue;
    CannotEnforce(keyword);
    inexact = true;
  }
  const bool refers = FindKeyword(node, "$ref") != nullptr;
  const SchemaNode* target = refers ? references_.Target(node) : nullptr;
  if (refers && target == nullptr) {
    CannotEnforce(fmt::format("$ref to {:.80}", node.at("$ref").get<std::string>()));
    inexact = true;
  }
  const unsigned types = AllowedTypes(node);
  std::erase_if(shapes, [&](const ValueShape& shape) { return (shape.types & types) == 0; });
  for (ValueShape& shape : shapes) {
    allowance_.Spend(weight + shape.facets.size() + shape.excluded.size());
    shape.types &= types;
    shape.inexact = shape.inexact || inexact;
    shape.facets.push_back({&node});
    if (const SchemaNode* negated = FindKeyword(node, "not")) shape.excluded.push_back(negated);
  }
  if (shapes.empty()) return shapes;
  if (target != nullptr) shapes = Narrow(std::move(shapes), *target, depth + 1);
  if (const SchemaNode* parts = FindKeyword(node, "allOf")) {
    for (const SchemaNode& part : *parts) shapes = Narrow(std::move(shapes), part, depth + 1);
  }
  if (const SchemaNode* any = FindKeyword(node, "anyOf"))
    shapes = Branch(shapes, *any, false, depth);
  if (const SchemaNode* one = FindKeyword(node, "oneOf"))
    shapes = Branch(shapes, *one, true, depth);
  for (ValueShape& shape : shapes) {
    const auto is_open = [](const ValueShape::Facet& facet) { return facet.end == 0; };
    std::find_if(shape.facets.rbegin(), shape.facets.rend(), is_open)->end = shape.facets.size();
  }
  return shapes;
}

std::vector<ValueShape> Schema::Branch(const std::vector<ValueShape>& shapes,
                                       const SchemaNode& branches, bool exclusive, int depth) {
  // Long lists of named constants are common, and two of them never overlap.
  const bool constants =
      std::all_of(branches.begin(), branches.end(),
                  [](const SchemaNode& branch) { return branch.contains("const"); });
  std::vector<ValueShape> all;
  for (const SchemaNode& branch : branches) {
    allowance_.Spend(shapes.size());
    for (ValueShape& shape : Narrow(shapes, branch, depth + 1)) {
      if (exclusive && !constants) {
        allowance_.Spend(branches.size());
        for (const SchemaNode& other : branches) {
          if (&other != &branch) shape.excluded.push_back(&other);
        }
      }
      all.push_back(std::move(shape));
    }
    if (all.size() > kMaxAlternatives) {
      Fail(ErrorCode::kInvalidArgument, "a value has over {} alternatives", kMaxAlternatives);
    }
  }
  return all;
}

bool Schema::Fits(const SchemaNode& value, const Conjunction& schemas) {
  if (++fit_depth_ > kMaxIndirections) {
    Fail(ErrorCode::kInvalidArgument, "the schema's references loop");
  }
  const bool fits = std::ranges::any_of(
      Shapes(schemas), [&](const ValueShape& shape) { return FitsShape(value, shape, false); });
  --fit_depth_;
  return fits;
}

std::optional<Conjunction> Schema::Values(const ValueShape& shape) {
  std::optional<Conjunction> values = shape.ListedValues();
  if (!values) return std::nullopt;
  std::erase_if(*values, [&](const SchemaNode* value) { return !FitsShape(*value, shape, true); });
  return values;
}

// A value that `is_listed` lies in the first list, which is then not searched.
bool Schema::FitsShape(const SchemaNode& value, const ValueShape& shape, bool is_listed) {
  allowance_.Spend(shape.facets.size() * (8 + value.size() + value.size() * value.size() / 16));
  if ((shape.types & json_type::Of(value)) == 0) return false;
  const auto is_same = [&](const SchemaNode& other) { return IsSameValue(value, other); };
  for (const ValueShape::Facet& facet : shape.facets) {
    if (facet.node->contains("const")) {
      is_listed = false;
      if (!is_same(facet.node->at("const"))) return false;
    }
    const SchemaNode* list = FindKeyword(*facet.node, "enum");
    if (list == nullptr || std::exchange(is_listed, false)) continue;
    allowance_.Spend(list->size() * (1 + value.size()));
    if (std::none_of(list->begin(), list->end(), is_same)) return false;
  }
  return FitsOwnKeywords(value, shape) &&
         std::ranges::none_of(shape.excluded,
                              [&](const SchemaNode* other) { return Fits(value, {other}); });
}

bool Schema::FitsOwnKeywords(const SchemaNode& value, const ValueShape& shape) {
  if (value.is_number()) {
    bool fits = true;
    if ((shape.ConstrainedTypes() & json_type::kNumber) == 0) return fits;
    TryTo("bounds", [&] { fits = Numbers(shape)->Matches(DecimalText(value)); });
    return fits;
  }
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    return shape.Range("minLength", "maxLength")
               .Holds(std::ranges::count_if(text, starts_character)) &&
           std::ranges::all_of(shape.All("pattern"),
                               [&](const SchemaNode* pattern) { return Matches(text, *pattern); });
  }
  if (value.is_array()) {
    for (size_t i = 0; i < value.size(); ++i) {
      if (!Fits(value[i], shape.ItemSchemas(i))) return false;
    }
    return shape.Range("minItems", "maxItems").Holds(std::ssize(value));
  }
  if (!value.is_object()) return true;
  for (const auto& [name, member] : value.items()) {
    if (!Fits(name, shape.All("propertyNames")) || !Fits(member, MemberSchemas(shape, name))) {
      return false;
    }
  }
  return shape.Range("minProperties", "maxProperties").Holds(std::ssize(value)) &&
         std::ranges::all_of(shape.RequiredNames(),
                             [&](const std::string& name) { return value.contains(name); });
}

Conjunction Schema::MemberSchemas(const ValueShape& shape, const std::string& name) {
  for (const SchemaNode* listed : shape.All("properties")) allowance_.Spend(listed->size() / 16);
  allowance_.Spend(4 * shape.facets.size());
  return shape.MemberSchemas(&name,
                             [&](const std::string& pattern) { return Matches(name, pattern); });
}

// A pattern that cannot be enforced rules nothing out.
bool Schema::Matches(const std::string& text, const std::string& pattern) {
  bool matches = true;
  allowance_.Spend(4 + text.size());
  TryTo("pattern", [&] { matches = Pattern(pattern).Matches(text); });
  return matches;
}

const Automaton& Schema::Pattern(const std::string& pattern) {
  if (const auto known = patterns_.find(pattern); known != patterns_.end()) return known->second;
  if (pattern.size() > kMaxPatternBytes) {
    throw Unenforceable(fmt::format("it is over {} bytes", kMaxPatternBytes));
  }
  allowance_.Spend(4 * pattern.size());
  return patterns_.emplace(pattern, PatternAutomaton(pattern, allowance_)).first->second;
}

std::optional<Automaton> Schema::Texts(const ValueShape& shape) {
  if (const std::optional<Conjunction> values = Values(shape)) {
    std::vector<std::string> texts;
    for (const SchemaNode* value : *values) {
      if (value->is_string()) texts.push_back(*value);
    }
    return OneOfTexts(texts, allowance_);
  }
  std::optional<Automaton> texts;
  for (const std::string& pattern : PatternsOf(shape)) {
    texts = Intersection(texts.value_or(AnyText()), Pattern(pattern), allowance_);
  }
  return texts;
}

std::optional<Automaton> Schema::Numbers(const ValueShape& shape) {
  std::optional<Automaton> numbers;
  const auto require = [&](const Automaton& condition) {
    numbers = Intersection(numbers.value_or(AnyText()), condition, allowance_);
  };
  if ((shape.ConstrainedTypes() & json_type::kNumber) != 0) numbers = AnyText();
  for (const auto& [relation, bound] : BoundsOf(shape)) {
    require(NumbersThatAre(relation, DecimalText(*bound), allowance_));
  }
  for (const SchemaNode* factor : shape.All("multipleOf")) {
    require(MultiplesOf(DecimalText(*factor), allowance_));
  }
  return numbers;
}

}  // namespace hadal
