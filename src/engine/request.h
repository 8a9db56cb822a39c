// What goes into the engine and what comes out of it, in tokens. Text is the caller's business.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/image.h"
#include "base/token_constraint.h"

namespace hadal {

enum class RequestId : uint64_t {};

struct SamplingParams {
  float temperature = 1;  // 0: greedy.
  int top_k = 0;          // 0: all tokens.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::optional<uint64_t> seed;  // Default: a random one.
};

struct TokenBias {
  int32_t token = 0;
  float bias = 0;  // -infinity bans the token.
};

// A request whose prompt one server computes for another. Both get it with the same room.
struct Handoff {
  uint64_t room = 0;
  std::string prefill_host;  // These three are for the decode server.
  int prefill_port = 0;
  bool prefill_has_answered = false;  // Otherwise the request may still be on its way there.
};

struct Request {
  std::vector<int32_t> prompt;
  std::vector<ImageSpan> images;  // In the prompt's order. They replace its tokens there.
  std::string cache_salt;         // Only requests with the same one share cached prefixes.
  SamplingParams sampling;
  std::vector<TokenBias> logit_bias;

  // Default: the room left in the context. More than that room is kContextOverflow. With 0 the
  // prompt is only read, or scored.
  std::optional<int> max_tokens;
  int min_tokens = 0;  // No token that would stop the request is drawn before this many.
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;  // The model's end tokens do not stop it; stop_token_ids still do.

  int priority = 0;  // As in vLLM, lower values are served first.
  // The choices of one client's request have the same origin, and give way to others' first ones.
  uint64_t origin = 0;  // 0: it has no siblings.

  // Optional. It outranks biases and min_tokens. From Submit on, only the engine may use it.
  std::shared_ptr<TokenConstraint> constraint;

  // Report log-probabilities, each with this many of the likeliest tokens (0 to 20).
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;

  std::optional<Handoff> handoff;  // An engine without a DisaggregationMode ignores it.
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

// Of the model's own distribution, before biases, penalties and temperature.
struct TokenScore {
  float logprob = 0;
  std::vector<TokenLogprob> top;  // Best first.
};

enum class FinishReason {
  kStop,  // The last token is an end token or one of stop_token_ids.
  kLength,
  kCancelled,
  kError,
};

// What a request produced since its previous event. Every request ends with exactly one event that
// has a finish reason.
struct RequestEvent {
  std::vector<int32_t> tokens;
  std::vector<TokenScore> scores;  // One for each of `tokens`, if `logprobs` was set.
  // In the first event only, if `prompt_logprobs` was set: entry i scores prompt token i + 1.
  std::vector<TokenScore> prompt_scores;
  int cached_tokens = 0;     // Prompt tokens taken from the prefix cache; the same in every event.
  double queue_seconds = 0;  // From Submit to the request's first step; likewise.
  std::optional<FinishReason> finish_reason;
  std::optional<Error> error;  // With kError.
};

// Called on the engine's thread, between steps: it should hand the event on and return. It may
// call the engine's methods, and must not throw.
using EventCallback = std::function<void(RequestEvent)>;

}  // namespace hadal
