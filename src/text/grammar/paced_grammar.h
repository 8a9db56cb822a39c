// Keeps a grammar that is slow to follow from holding up the engine. Its matchers work on their
// caller's thread while that is quick, and otherwise on a thread that belongs to their request.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>

#include "text/grammar/matcher.h"

namespace hadal {

// All are processor time.
struct PaceLimits {
  // A matcher is slow if its masks take longer than its share of this, among all matchers in use.
  std::chrono::nanoseconds quick_step = std::chrono::milliseconds(4);
  std::chrono::nanoseconds always_quick = std::chrono::microseconds(200);
  // A mask that holds its caller for this long is given up, and made again on the other thread.
  std::chrono::nanoseconds longest_hold = std::chrono::milliseconds(10);

  // A request earns time as it goes on, may save up only so much, and fails when it has none left.
  std::chrono::nanoseconds earned_by_mask = std::chrono::milliseconds(50);  // Among its choices.
  std::chrono::nanoseconds earned_by_token = std::chrono::microseconds(100);
  std::chrono::nanoseconds most_saved = std::chrono::seconds(1);
};

// The grammar for the choices of one request, which share its thread and its time. Masks have
// `mask_words` words.
std::shared_ptr<const Grammar> PaceGrammar(std::shared_ptr<const Grammar> grammar,
                                           size_t mask_words, const PaceLimits& limits = {});

// Whether `constraint`, which is not paced, accepts all of `tokens`. Throws kInvalidArgument if
// that takes more time than a request has, and kUnavailable once `stop` is requested.
bool AcceptInTime(TokenConstraint& constraint, std::span<const int32_t> tokens,
                  const std::stop_token& stop, const PaceLimits& limits = {});

}  // namespace hadal
