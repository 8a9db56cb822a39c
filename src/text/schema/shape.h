// One way for a value to fit a schema: references are followed and a branch of each choice is
// taken, which leaves plain keywords that must all hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "text/schema/automaton.h"

namespace hadal {

using SchemaNode = nlohmann::ordered_json;  // Properties are generated in the schema's order.
using Conjunction = std::vector<const SchemaNode*>;  // Schemas that a value must all fit.

namespace json_type {

inline constexpr unsigned kNull = 1;
inline constexpr unsigned kBoolean = 2;
inline constexpr unsigned kInteger = 4;
inline constexpr unsigned kFraction = 8;
inline constexpr unsigned kNumber = kInteger | kFraction;
inline constexpr unsigned kString = 16;
inline constexpr unsigned kArray = 32;
inline constexpr unsigned kObject = 64;
inline constexpr unsigned kAny = 127;

unsigned Of(const SchemaNode& value);

}  // namespace json_type

// Null if the keyword is absent, or is null, as some clients write it.
const SchemaNode* FindKeyword(const SchemaNode& node, const char* keyword);

struct CountRange {
  int64_t least = 0;
  int64_t most = kUnlimited;

  bool Holds(int64_t count) const { return count >= least && count <= most; }
  bool operator==(const CountRange&) const = default;
};

struct ValueShape {
  struct Facet {
    const SchemaNode* node = nullptr;
    size_t end = 0;  // The facets from this one up to here are its own subschemas.
  };

  unsigned types = json_type::kAny;
  std::vector<Facet> facets;
  Conjunction excluded;  // Schemas that the value must not fit: `not`, and oneOf's other branches.
  bool inexact = false;  // A keyword was left out, so it allows too much.

  // The keyword's value in each facet that has it.
  Conjunction All(const char* keyword) const;
  CountRange Range(const char* least_keyword, const char* most_keyword) const;
  std::vector<std::string> RequiredNames() const;
  // The values of the first `const` or `enum`, which other keywords may yet rule out.
  std::optional<Conjunction> ListedValues() const;

  // The types that some keyword is about.
  unsigned ConstrainedTypes() const;
  // The types to generate. With no `type`, those that the other keywords evidently have in mind.
  unsigned IntendedTypes() const;

  // How many items have a schema of their own, and the schemas of one item.
  size_t NumLeadingItems() const;
  Conjunction ItemSchemas(size_t index) const;
  // `name` is null for one that no `properties` lists. `matches` is asked about each pattern.
  Conjunction MemberSchemas(const std::string* name,
                            const std::function<bool(const std::string&)>& matches) const;
};

}  // namespace hadal
