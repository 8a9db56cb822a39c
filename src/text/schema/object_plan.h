// Decides which members an object of some shape is generated with, in JSON or as a call's
// parameters.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/schema/schema.h"

namespace hadal {

struct ObjectPlan {
  struct Member {
    std::string name;
    Conjunction schemas;
    bool required = false;
  };
  struct FurtherMembers {
    Automaton names;
    Conjunction schemas;
  };

  std::vector<Member> members;  // In the schema's order.
  std::vector<FurtherMembers> further;
  CountRange count;
};

// Nothing if no object fits. An object with `properties` gets further members only if a keyword
// asks for them, and `with_further_beside_listed` allows it.
std::optional<ObjectPlan> PlanObject(Schema& schema, const ValueShape& shape,
                                     bool with_further_beside_listed);

// The shapes of what `shape` excludes, as far as they have one of `types`.
std::vector<ValueShape> ExcludedShapes(Schema& schema, const ValueShape& shape, unsigned types);

// The strings of a shape, with its lengths but not its exclusions. Throws Unenforceable.
Automaton ExactTexts(Schema& schema, const ValueShape& shape);

}  // namespace hadal
