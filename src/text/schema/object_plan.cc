#include "text/schema/object_plan.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

namespace hadal {
namespace {

class ObjectPlanner {
 public:
  ObjectPlanner(Schema& schema, const ValueShape& shape)
      : schema_(schema), allowance_(schema.allowance()), shape_(shape) {
    for (const SchemaNode* listed : shape.All("properties")) {
      for (const auto& member : listed->get_ref<const SchemaNode::object_t&>()) List(member.first);
    }
    for (const std::string& name : shape.RequiredNames()) {
      List(name);
      required_.insert(name);
    }
  }

  std::optional<ObjectPlan> Plan(bool with_further_beside_listed) {
    for (const ValueShape& other : ExcludedShapes(schema_, shape_, json_type::kObject)) {
      if (!Avoid(other)) return std::nullopt;
    }
    ObjectPlan plan = {.count = shape_.Range("minProperties", "maxProperties")};
    for (const std::string& name : names_) {
      const bool required = required_.contains(name);
      if (!absent_.contains(name) && schema_.Fits(name, shape_.All("propertyNames"))) {
        plan.members.push_back({name, schema_.MemberSchemas(shape_, name), required});
      } else if (required) {
        return std::nullopt;
      }
    }
    const bool asked_for =
        shape_.All("properties").empty() || !shape_.All("additionalProperties").empty() ||
        !shape_.All("unevaluatedProperties").empty() || !shape_.All("patternProperties").empty() ||
        plan.count.least > std::ssize(plan.members);
    if (asked_for && (with_further_beside_listed || plan.members.empty())) {
      schema_.TryTo("further properties", [&] { plan.further = FurtherMembers(); });
    }
    return plan;
  }

 private:
  void List(const std::string& name) {
    allowance_.Spend(8);
    if (listed_.insert(name).second) names_.push_back(name);
  }

  // Keeps the object from fitting `other`. False if every object would.
  bool Avoid(const ValueShape& other) {
    for (const std::string& name : required_) {
      if (AreDisjoint(schema_.MemberSchemas(shape_, name), schema_.MemberSchemas(other, name))) {
        return true;
      }
    }
    for (const std::string& name : other.RequiredNames()) {
      if (required_.contains(name)) continue;
      List(name);
      absent_.insert(name);
      return true;
    }
    const auto has = [&](const char* keyword) { return !other.All(keyword).empty(); };
    const bool always_fits =
        !other.ListedValues() && other.excluded.empty() &&
        std::ranges::none_of(
            std::array{"properties", "additionalProperties", "patternProperties",
                       "unevaluatedProperties", "propertyNames", "minProperties", "maxProperties"},
            has);
    if (!always_fits) schema_.CannotEnforce("not, or oneOf with objects that may overlap,");
    return !always_fits;
  }

  // False also where it cannot tell.
  bool AreDisjoint(const Conjunction& ours, const Conjunction& theirs) {
    unsigned their_types = 0;
    for (const ValueShape& shape : schema_.Shapes(theirs)) their_types |= shape.types;
    return std::ranges::all_of(schema_.Shapes(ours), [&](const ValueShape& shape) {
      const std::optional<Conjunction> values = schema_.Values(shape);
      if (!values) return (shape.IntendedTypes() & their_types) == 0;
      return std::ranges::none_of(
          *values, [&](const SchemaNode* value) { return schema_.Fits(*value, theirs); });
    });
  }

  // The names that are not listed, split by which patterns they match.
  std::vector<ObjectPlan::FurtherMembers> FurtherMembers() {
    std::set<std::string> patterns;
    for (const SchemaNode* by_pattern : shape_.All("patternProperties")) {
      for (const auto& [pattern, member] : by_pattern->items()) patterns.insert(pattern);
    }
    const auto schemas_of = [&](const std::set<std::string>& matched) {
      return shape_.MemberSchemas(nullptr,
                                  [&](const std::string& one) { return matched.contains(one); });
    };
    if (patterns.empty() && schema_.Shapes(schemas_of({})).empty()) return {};
    std::vector<std::pair<Automaton, std::set<std::string>>> groups = {{UnlistedNames(), {}}};
    for (const std::string& pattern : patterns) {
      const Automaton& matching = schema_.Pattern(pattern);
      const Automaton others = Complement(matching, allowance_);
      for (size_t i = groups.size(); i-- > 0;) {
        allowance_.Spend(64 + 8 * patterns.size());
        groups.emplace_back(Intersection(groups[i].first, matching, allowance_), groups[i].second);
        groups.back().second.insert(pattern);
        groups[i].first = Intersection(groups[i].first, others, allowance_);
      }
      std::erase_if(groups, [](const auto& group) { return group.first.states.empty(); });
    }
    std::vector<ObjectPlan::FurtherMembers> further;
    further.reserve(groups.size());
    for (auto& [names, matched] : groups)
      further.push_back({std::move(names), schemas_of(matched)});
    return further;
  }

  // By De Morgan's law: a name fits `propertyNames` unless it is outside each of its shapes.
  Automaton UnlistedNames() {
    Automaton outside = AnyText();
    for (const ValueShape& shape : schema_.Shapes(shape_.All("propertyNames"))) {
      if ((shape.types & json_type::kString) == 0) continue;
      Automaton inside = ExactTexts(schema_, shape);
      for (const ValueShape& other : ExcludedShapes(schema_, shape, json_type::kString)) {
        inside =
            Intersection(inside, Complement(ExactTexts(schema_, other), allowance_), allowance_);
      }
      outside = Intersection(outside, Complement(inside, allowance_), allowance_);
    }
    return Intersection(Complement(outside, allowance_),
                        Complement(OneOfTexts(names_, allowance_), allowance_), allowance_);
  }

  Schema& schema_;
  Allowance& allowance_;
  const ValueShape& shape_;
  std::vector<std::string> names_;  // In the schema's order.
  std::set<std::string> listed_;    // The same.
  std::set<std::string> required_;
  std::set<std::string> absent_;
};

}  // namespace

std::optional<ObjectPlan> PlanObject(Schema& schema, const ValueShape& shape,
                                     bool with_further_beside_listed) {
  return ObjectPlanner(schema, shape).Plan(with_further_beside_listed);
}

std::vector<ValueShape> ExcludedShapes(Schema& schema, const ValueShape& shape, unsigned types) {
  std::vector<ValueShape> shapes;
  for (const SchemaNode* excluded : shape.excluded) {
    for (ValueShape& other : schema.Shapes({excluded})) {
      const auto has_type = [&](const SchemaNode* value) {
        return (json_type::Of(*value) & types) != 0;
      };
      const std::optional<Conjunction> values = schema.Values(other);
      const bool relevant =
          values ? std::ranges::any_of(*values, has_type) : (other.types & types) != 0;
      if (relevant && !other.inexact) shapes.push_back(std::move(other));
    }
  }
  return shapes;
}

Automaton ExactTexts(Schema& schema, const ValueShape& shape) {
  const CountRange length = shape.Range("minLength", "maxLength");
  return WithLength(schema.Texts(shape).value_or(AnyText()), length.least, length.most,
                    schema.allowance());
}

}  // namespace hadal
