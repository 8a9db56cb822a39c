// A client's JSON schema: the shapes that its parts allow, and the values that fit them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/schema/automaton.h"
#include "text/schema/references.h"
#include "text/schema/shape.h"

namespace hadal {

struct SchemaText {
  std::string_view json;
  bool strict = false;  // Refuse it, rather than enforce only a part of it.
};

// Methods throw kInvalidArgument, or the JSON library's exception for a keyword of the wrong type.
class Schema {
 public:
  // Borrows `allowance`.
  Schema(const SchemaText& text, Allowance& allowance);
  ~Schema();

  const SchemaNode& root() const { return *root_; }
  bool strict() const { return strict_; }
  Allowance& allowance() const { return allowance_; }

  // A value fits `schemas` if it fits one of these.
  std::vector<ValueShape> Shapes(const Conjunction& schemas);

  bool Fits(const SchemaNode& value, const Conjunction& schemas);
  // Those of the shape's listed values that fit it. Nothing if it lists none.
  std::optional<Conjunction> Values(const ValueShape& shape);

  Conjunction MemberSchemas(const ValueShape& shape, const std::string& name);

  // These three throw Unenforceable, and ignore what the shape excludes.
  const Automaton& Pattern(const std::string& pattern);
  // The shape's strings, of any length. Nothing if it has no pattern, format or listed values.
  std::optional<Automaton> Texts(const ValueShape& shape);
  // Its numbers' spellings, among other texts. Nothing if only their type is given.
  std::optional<Automaton> Numbers(const ValueShape& shape);

  // Throws if the schema is strict.
  void CannotEnforce(std::string_view what) const;

  // Runs `enforce`. If that throws Unenforceable, `keyword` cannot be enforced.
  template <typename Enforce>
  void TryTo(std::string_view keyword, Enforce enforce) const {
    try {
      enforce();
    } catch (const Unenforceable& error) {
      CannotEnforce(fmt::format("{} ({})", keyword, error.what()));
    }
  }

 private:
  std::vector<ValueShape> Narrow(std::vector<ValueShape> shapes, const SchemaNode& node, int depth);
  std::vector<ValueShape> Branch(const std::vector<ValueShape>& shapes, const SchemaNode& branches,
                                 bool exclusive, int depth);
  bool FitsShape(const SchemaNode& value, const ValueShape& shape, bool is_listed);
  bool FitsOwnKeywords(const SchemaNode& value, const ValueShape& shape);
  bool Matches(const std::string& text, const std::string& pattern);

  std::unique_ptr<const SchemaNode> root_;
  bool strict_;
  Allowance& allowance_;
  SchemaReferences references_;
  std::map<std::string, Automaton> patterns_;
  int fit_depth_ = 0;
};

}  // namespace hadal
