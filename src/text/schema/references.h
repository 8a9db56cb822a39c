// Finds what each $ref of a schema points to, within the same document.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace hadal {

class SchemaReferences {
 public:
  // Borrows `root`.
  explicit SchemaReferences(const nlohmann::ordered_json& root);

  // `node` has a $ref. Null if it names another document; throws if its target is missing.
  const nlohmann::ordered_json* Target(const nlohmann::ordered_json& node) const;

 private:
  void Index(const nlohmann::ordered_json& node, std::string base);

  std::map<std::string, const nlohmann::ordered_json*> named_;  // By $id, or by $id#anchor.
  std::map<const nlohmann::ordered_json*, std::string> bases_;  // Of the nodes with a $ref.
};

}  // namespace hadal
