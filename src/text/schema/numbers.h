// Conditions on numbers, as automata over their decimal spellings, which have no exponent.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "text/schema/automaton.h"

namespace hadal {

enum class Relation { kBelow, kAtMost, kEqual, kAtLeast, kAbove };

// The shortest spelling, with no exponent, that reads back as the same number.
std::string DecimalText(const nlohmann::ordered_json& number);

// These take a DecimalText. What they say about text that is no number means nothing.
Automaton NumbersThatAre(Relation relation, const std::string& bound, Allowance& allowance);
Automaton MultiplesOf(const std::string& factor, Allowance& allowance);

}  // namespace hadal
