// Writes the grammar of the values that fit a schema. All that it allows is valid. It leaves out
// some valid values, such as objects whose members are in another order than the schema's.
#pragma once

#include <map>
#include <string>

#include "text/schema/ebnf.h"
#include "text/schema/object_plan.h"
#include "text/schema/schema.h"

namespace hadal {

class ValueGrammar {
 public:
  explicit ValueGrammar(Schema& schema) : schema_(schema), ebnf_(schema.allowance()) {}

  Ebnf& ebnf() { return ebnf_; }

  // In JSON.
  Expression Value(Conjunction schemas);
  // The same for one shape, and only for values of `types`.
  Expression Value(const ValueShape& shape, unsigned types);
  // The characters and the end of a string, for a shape that lists no values.
  Expression Text(const ValueShape& shape, StringSpelling spelling);

 private:
  struct Known {
    bool finished = false;
    Expression name;
  };

  Expression Number(const ValueShape& shape, unsigned types);
  Expression Array(const ValueShape& shape);
  Expression Object(const ObjectPlan& plan);
  Expression FurtherMember(const ObjectPlan& plan);
  Expression Member(const std::string& key, const Conjunction& schemas);
  std::string Space();
  std::string Comma();
  // Items or members, up to the bracket that closes them.
  Expression Run(const Expression& one, CountRange count, const std::string& close);
  bool IsQuickToCompile(const Automaton& automaton) const;

  Schema& schema_;
  Ebnf ebnf_;
  std::map<Conjunction, Known> known_;
  int depth_ = 0;
};

}  // namespace hadal
