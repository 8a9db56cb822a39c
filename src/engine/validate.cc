#include "engine/validate.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <string_view>

#include "backend/sampling_ops.h"
#include "cache/digest.h"

namespace hadal {
namespace {

// Dividing logits by less would overflow, and the draw is all but greedy long before.
constexpr float kMinTemperature = 1e-5F;

template <typename T>
void Require(bool holds, std::string_view name, std::string_view expected, T value) {
  if (!holds) Fail(ErrorCode::kInvalidArgument, "{} must be {}, not {}", name, expected, value);
}

void CheckToken(std::string_view name, int32_t token, int vocab_size) {
  if (token < 0 || token >= vocab_size) {
    Fail(ErrorCode::kInvalidArgument, "{} holds the token id {}; this model's ids are 0 to {}",
         name, token, vocab_size - 1);
  }
}

void ResolveLengths(Request& request, int context_length) {
  if (request.prompt.empty()) Fail(ErrorCode::kInvalidArgument, "the prompt has no tokens");
  const int64_t room = context_length - std::ssize(request.prompt);
  const int64_t wanted = request.max_tokens.value_or(std::max<int64_t>(room, 1));
  Require(wanted >= 0, "max_tokens", "0 or more", wanted);
  if (wanted > room) {
    Fail(ErrorCode::kContextOverflow,
         "This model's maximum context length is {} tokens. However, you requested {} tokens ({} "
         "in the prompt, {} in the completion). Please reduce the length of either.",
         context_length, std::ssize(request.prompt) + wanted, request.prompt.size(), wanted);
  }
  request.max_tokens = static_cast<int>(wanted);
  Require(request.min_tokens >= 0 && request.min_tokens <= wanted, "min_tokens",
          fmt::format("0 to max_tokens ({})", wanted), request.min_tokens);
}

// The tree's key of a page may hold only a part of this. With a secret in it, nobody can search for
// two images that share that part.
ImageDigest SecretDigestOf(const Image& image) {
  static const ImageDigest kSecret = [] {
    std::random_device source;
    ImageDigest secret;
    std::ranges::generate(secret, std::ref(source));
    return secret;
  }();
  return std::bit_cast<ImageDigest>(Hasher().Add(kSecret).Add(image.digest).Finish());
}

// Each position gets 31 bits. Nothing at the first depends on the image, so a page that does has at
// least 62 of them in its key, and from a span's eighth position on all 248.
void KeyImages(Request& request, const std::optional<ImageGeometry>& geometry) {
  int64_t end = 0;
  for (const auto& [first, image] : request.images) {
    if (!geometry) Fail(ErrorCode::kInvalidArgument, "this model sees no images");
    const int width = image->width;
    const int height = image->height;
    Require(std::min(width, height) > 0 && width % geometry->patch_size == 0 &&
                height % geometry->patch_size == 0 &&
                std::ssize(image->pixels) == int64_t{3} * width * height &&
                image->num_tokens == geometry->SpanTokens(width, height) &&
                image->num_tokens <= geometry->max_image_tokens,
            "an image", "of a size that the model takes", fmt::format("{} x {}", width, height));
    Require(first >= end && first <= std::ssize(request.prompt) - image->num_tokens,
            "an image's position", "inside the prompt and after the previous image", first);
    const ImageDigest digest = SecretDigestOf(*image);
    for (int i = 0; i < image->num_tokens; ++i) {
      request.prompt[first + i] = -1 - static_cast<int32_t>(digest[i % digest.size()] >> 1);
    }
    end = first + image->num_tokens;
  }
}

void ResolveSampling(SamplingParams& params, int vocab_size) {
  Require(std::isfinite(params.temperature) && params.temperature >= 0, "temperature", "0 or more",
          params.temperature);
  Require(params.top_k >= 0, "top_k", "0 or more", params.top_k);
  Require(params.top_p > 0 && params.top_p <= 1, "top_p", "above 0 and at most 1", params.top_p);
  Require(params.min_p >= 0 && params.min_p <= 1, "min_p", "0 to 1", params.min_p);
  Require(std::isfinite(params.repetition_penalty) && params.repetition_penalty > 0,
          "repetition_penalty", "above 0", params.repetition_penalty);
  Require(std::isfinite(params.presence_penalty), "presence_penalty", "finite",
          params.presence_penalty);
  Require(std::isfinite(params.frequency_penalty), "frequency_penalty", "finite",
          params.frequency_penalty);

  if (params.temperature < kMinTemperature) params.temperature = 0;
  if (params.top_k >= vocab_size) params.top_k = 0;
  if (!params.seed) {
    std::random_device source;
    params.seed = uint64_t{source()} << 32 | source();
  }
}

void ResolveStops(Request& request, const EngineInfo& info) {
  std::vector<int32_t>& stops = request.stop_token_ids;
  for (const int32_t token : stops) CheckToken("stop_token_ids", token, info.vocab_size);
  if (!request.ignore_eos) {
    std::ranges::copy_if(info.eos_token_ids, std::back_inserter(stops),
                         [&](int32_t token) { return token >= 0 && token < info.vocab_size; });
  }
  std::ranges::sort(stops);
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
}

void CheckBiases(const Request& request, int vocab_size) {
  for (const auto& [token, bias] : request.logit_bias) {
    CheckToken("logit_bias", token, vocab_size);
    Require(bias < std::numeric_limits<float>::infinity(), "a logit_bias", "below infinity", bias);
  }
  // min_tokens bans each stop token with a bias of its own.
  const size_t count =
      request.logit_bias.size() + (request.min_tokens > 0 ? request.stop_token_ids.size() : 0);
  Require(count <= kMaxLogitBiases, "the number of biased tokens",
          fmt::format("at most {}", kMaxLogitBiases), count);
}

void ResolveLogprobs(std::string_view name, std::optional<int>& num_top, int vocab_size) {
  if (!num_top) return;
  Require(*num_top >= 0 && *num_top <= kMaxTopLogprobs, name,
          fmt::format("0 to {}", kMaxTopLogprobs), *num_top);
  num_top = std::min(*num_top, vocab_size);
}

}  // namespace

Request ValidateRequest(Request request, const EngineInfo& info) {
  ResolveLengths(request, info.context_length);
  for (const int32_t token : request.prompt) CheckToken("the prompt", token, info.vocab_size);
  KeyImages(request, info.images);
  ResolveSampling(request.sampling, info.vocab_size);
  ResolveStops(request, info);
  CheckBiases(request, info.vocab_size);
  ResolveLogprobs("logprobs", request.logprobs, info.vocab_size);
  ResolveLogprobs("prompt_logprobs", request.prompt_logprobs, info.vocab_size);
  return request;
}

}  // namespace hadal
