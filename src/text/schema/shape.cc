#include "text/schema/shape.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace hadal {
namespace {

constexpr std::pair<const char*, unsigned> kTypedKeywords[] = {
    {"properties", json_type::kObject},
    {"required", json_type::kObject},
    {"additionalProperties", json_type::kObject},
    {"unevaluatedProperties", json_type::kObject},
    {"patternProperties", json_type::kObject},
    {"propertyNames", json_type::kObject},
    {"minProperties", json_type::kObject},
    {"maxProperties", json_type::kObject},
    {"items", json_type::kArray},
    {"prefixItems", json_type::kArray},
    {"unevaluatedItems", json_type::kArray},
    {"minItems", json_type::kArray},
    {"maxItems", json_type::kArray},
    {"pattern", json_type::kString},
    {"minLength", json_type::kString},
    {"maxLength", json_type::kString},
    {"minimum", json_type::kNumber},
    {"maximum", json_type::kNumber},
    {"exclusiveMinimum", json_type::kNumber},
    {"exclusiveMaximum", json_type::kNumber},
    {"multipleOf", json_type::kNumber}};

// Draft 7 has the leading items in `items`, and the rest in `additionalItems`.
std::pair<const SchemaNode*, const SchemaNode*> LeadingAndOtherItems(const SchemaNode& node) {
  const SchemaNode* items = FindKeyword(node, "items");
  if (items != nullptr && items->is_array()) return {items, FindKeyword(node, "additionalItems")};
  return {FindKeyword(node, "prefixItems"), items};
}

// `add_own(node, schemas)` adds what a facet says about the child. Where it and its subschemas say
// nothing, its `unevaluated` keyword applies.
template <typename AddOwn>
Conjunction ChildSchemas(const ValueShape& shape, const char* unevaluated, AddOwn add_own) {
  Conjunction schemas;
  std::vector<bool> evaluated;
  for (const ValueShape::Facet& facet : shape.facets) {
    const size_t before = schemas.size();
    add_own(*facet.node, schemas);
    evaluated.push_back(schemas.size() > before);
  }
  for (size_t i = shape.facets.size(); i-- > 0;) {
    const SchemaNode* schema = FindKeyword(*shape.facets[i].node, unevaluated);
    const auto end = evaluated.begin() + shape.facets[i].end;
    if (schema == nullptr || std::find(evaluated.begin() + i, end, true) != end) continue;
    schemas.push_back(schema);
    evaluated[i] = true;
  }
  return schemas;
}

}  // namespace

unsigned json_type::Of(const SchemaNode& value) {
  if (value.is_number()) {
    return value.get<double>() == std::floor(value.get<double>()) ? kInteger : kFraction;
  }
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_null() ? kNull : kBoolean;
}

const SchemaNode* FindKeyword(const SchemaNode& node, const char* keyword) {
  const auto found = node.find(keyword);
  return found == node.end() || found->is_null() ? nullptr : &*found;
}

Conjunction ValueShape::All(const char* keyword) const {
  Conjunction values;
  for (const Facet& facet : facets) {
    if (const SchemaNode* value = FindKeyword(*facet.node, keyword)) values.push_back(value);
  }
  return values;
}

CountRange ValueShape::Range(const char* least_keyword, const char* most_keyword) const {
  const auto count = [](const SchemaNode* value) {
    return static_cast<int64_t>(std::clamp<double>(value->get<double>(), -1, kUnlimited));
  };
  CountRange range;
  for (const SchemaNode* least : All(least_keyword)) {
    range.least = std::max(range.least, count(least));
  }
  for (const SchemaNode* most : All(most_keyword)) range.most = std::min(range.most, count(most));
  return range;
}

// Draft 3's `"required": true` on a property says nothing that a grammar needs.
std::vector<std::string> ValueShape::RequiredNames() const {
  std::vector<std::string> names;
  for (const SchemaNode* list : All("required")) {
    if (!list->is_boolean()) names.insert(names.end(), list->begin(), list->end());
  }
  return names;
}

std::optional<Conjunction> ValueShape::ListedValues() const {
  for (const Facet& facet : facets) {
    if (facet.node->contains("const")) return Conjunction{&facet.node->at("const")};
    if (const SchemaNode* list = FindKeyword(*facet.node, "enum")) {
      Conjunction values;
      for (const SchemaNode& value : list->get_ref<const SchemaNode::array_t&>()) {
        values.push_back(&value);
      }
      return values;
    }
  }
  return std::nullopt;
}

unsigned ValueShape::ConstrainedTypes() const {
  unsigned constrained = 0;
  for (const auto& [keyword, type] : kTypedKeywords) {
    if (!All(keyword).empty()) constrained |= type;
  }
  return constrained;
}

unsigned ValueShape::IntendedTypes() const {
  const unsigned meant = ConstrainedTypes() & types;
  return meant == 0 || !All("type").empty() ? types : meant;
}

size_t ValueShape::NumLeadingItems() const {
  size_t count = 0;
  for (const Facet& facet : facets) {
    const SchemaNode* leading = LeadingAndOtherItems(*facet.node).first;
    if (leading != nullptr) count = std::max(count, leading->size());
  }
  return count;
}

Conjunction ValueShape::ItemSchemas(size_t index) const {
  return ChildSchemas(*this, "unevaluatedItems", [&](const SchemaNode& node, Conjunction& schemas) {
    const auto [leading, other] = LeadingAndOtherItems(node);
    if (leading != nullptr && index < leading->size()) {
      schemas.push_back(&leading->at(index));
    } else if (other != nullptr) {
      schemas.push_back(other);
    }
  });
}

Conjunction ValueShape::MemberSchemas(
    const std::string* name, const std::function<bool(const std::string&)>& matches) const {
  const auto add_own = [&](const SchemaNode& node, Conjunction& schemas) {
    const size_t before = schemas.size();
    const SchemaNode* listed = FindKeyword(node, "properties");
    if (name != nullptr && listed != nullptr && listed->contains(*name)) {
      schemas.push_back(&listed->at(*name));
    }
    if (const SchemaNode* patterns = FindKeyword(node, "patternProperties")) {
      for (const auto& [pattern, schema] : patterns->items()) {
        if (matches(pattern)) schemas.push_back(&schema);
      }
    }
    const SchemaNode* additional = FindKeyword(node, "additionalProperties");
    if (schemas.size() == before && additional != nullptr) schemas.push_back(additional);
  };
  return ChildSchemas(*this, "unevaluatedProperties", add_own);
}

}  // namespace hadal
