// Random JSON schemas, and a validator for the keywords that they use.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <random>

namespace hadal {

// Of an object, with definitions that its parts refer to.
nlohmann::ordered_json RandomSchema(std::mt19937_64& random);

bool IsValid(const nlohmann::ordered_json& value, const nlohmann::ordered_json& schema);

}  // namespace hadal
