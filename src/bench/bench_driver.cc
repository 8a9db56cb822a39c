#include "bench/bench_driver.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/run/step_buffers.h"
#include "engine/validate.h"

namespace hadal {
namespace {

constexpr int kWarmUpSteps = 4;  // Enough to capture a graph and to have launched it.
constexpr int kCountedSteps = 8;
constexpr int kSmallChunk = 256;  // Smaller than any default.

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

int ContextFor(const BatchWorkload& workload, const EngineOptions& options) {
  // Early sequences decode while the later ones are read. A chunk may end early for a snapshot.
  const int64_t chunk =
      std::clamp(options.chunked_prefill_size.value_or(kSmallChunk), 1, kSmallChunk);
  const int64_t prefill_steps =
      (workload.batch_size - 1) * (CeilDiv(int64_t{workload.input_length}, chunk) + 2);
  const int64_t steps = prefill_steps + kWarmUpSteps + workload.decode_steps + kCountedSteps + 4;
  const int drafts =
      options.speculative_num_steps.value_or(options.simulate_acceptance ? kMaxDecodeRows - 1 : 0);
  const int64_t length = workload.input_length + steps * (drafts + 1);
  return static_cast<int>(std::min<int64_t>(length, INT32_MAX / 2));
}

bool BenchDriver::Fits(const BatchWorkload& workload, const EngineOptions& options) const {
  const int context = ContextFor(workload, options);
  const EngineInfo& info = driver_.info();
  const int64_t pages = CeilDiv(context + kOvershootTokens, kPageTokens) + 1;
  return context <= info.context_length && workload.batch_size <= info.max_running_requests &&
         pages * workload.batch_size <= info.num_pages + 1;
}

BatchTiming BenchDriver::TimeBatch(const BatchWorkload& workload) {
  WarmUp(workload.input_length);
  BatchTiming timing;
  for (int i = 0; i < workload.batch_size; ++i) Add(RandomPrompt(workload.input_length));
  timing.prefill_seconds = Prefill();
  for (int i = 0; i < kWarmUpSteps; ++i) Advance();

  const auto generated = [&] {
    int64_t total = 0;
    for (const int64_t count : num_generated_) total += count;
    return total;
  };
  const int64_t generated_before = generated();
  const ExpertStats before = driver_.Stats().experts;
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < workload.decode_steps; ++i) Advance();
  timing.decode_seconds = SecondsSince(start);
  timing.host = driver_.Stats().experts;
  timing.host -= before;
  timing.decoded_tokens = generated() - generated_before;
  timing.context = workload.input_length +
                   (generated_before + timing.decoded_tokens / 2.0) / workload.batch_size;

  CountExperts(timing);
  const EngineStats stats = driver_.Stats();
  if (stats.num_running < workload.batch_size || stats.preemptions > 0) {
    Fail(ErrorCode::kContextOverflow,
         "the batch outgrew the context or the cache while it was timed; raise --context-length "
         "or --max-total-tokens");
  }
  const ModelPlan& plan = driver_.rank().model().plan();
  const auto context = static_cast<int64_t>(timing.context);
  timing.bytes_per_step = timing.routed_bytes_per_step +
                          static_cast<double>(plan.WeightBytesRead(context) +
                                              workload.batch_size * plan.CacheBytesRead(context));
  CancelAll();
  driver_.FlushCache();
  return timing;
}

FirstTokenTiming BenchDriver::TimeFirstToken(int input_length) {
  WarmUp(input_length);
  const std::vector<int32_t> prompt = RandomPrompt(input_length);
  FirstTokenTiming timing;
  for (double* seconds : {&timing.cold_seconds, &timing.repeated_seconds}) {
    Add(prompt, 1);
    *seconds = Prefill();
    timing.cached_tokens = cached_tokens_;
    CancelAll();
  }
  driver_.FlushCache();
  return timing;
}

ImageTiming BenchDriver::TimeLargestImage() {
  const std::optional<ImageGeometry>& geometry = driver_.info().images;
  if (!geometry) Fail(ErrorCode::kUnsupported, "--mode image: the checkpoint has no vision tower");
  const int room = geometry->max_image_tokens - 2;  // For the rows, with their newlines.
  const int rows = static_cast<int>(std::sqrt(room - 1));
  Image image = {.width = (room / rows - 1) * geometry->cell_size(),
                 .height = rows * geometry->cell_size()};
  image.num_tokens = static_cast<int>(geometry->SpanTokens(image.width, image.height));
  image.pixels.resize(size_t{3} * image.width * image.height);
  std::ranges::generate(image.pixels, [&] { return static_cast<uint8_t>(random_()); });
  std::array<double, 3> seconds;
  for (double& trial : seconds) {
    ++image.digest[0];
    const Clock::time_point start = Clock::now();
    driver_.rank().model().EncodeImage(image);
    trial = SecondsSince(start);
  }
  std::ranges::sort(seconds);
  return {image.width, image.height, image.num_tokens, seconds[1]};
}

std::vector<int32_t> BenchDriver::RandomPrompt(int length) {
  std::vector<int32_t> prompt(length);
  for (int32_t& token : prompt) {
    token = static_cast<int32_t>(random_() % driver_.info().vocab_size);
  }
  return prompt;
}

// It samples: with random weights greedy decoding repeats one token, and so one set of experts.
void BenchDriver::Add(std::vector<int32_t> prompt, std::optional<int> max_tokens) {
  Request request{.prompt = std::move(prompt),
                  .sampling = {.seed = random_()},
                  .max_tokens = max_tokens,
                  .ignore_eos = true};
  driver_.Add(RequestId{num_generated_.size()},
              ValidateRequest(std::move(request), driver_.info()));
  num_generated_.push_back(0);
}

double BenchDriver::Prefill() {
  const Clock::time_point start = Clock::now();
  while (std::ranges::count(num_generated_, 0) > 0) Advance();
  return SecondsSince(start);
}

void BenchDriver::Advance() {
  driver_.Advance();
  for (const auto& [id, event] : driver_.TakeEvents()) {
    num_generated_[static_cast<size_t>(id)] += std::ssize(event.tokens);
    cached_tokens_ = event.cached_tokens;
  }
}

// Counting waits for each step, so it has steps of its own, after those that were timed.
void BenchDriver::CountExperts(BatchTiming& timing) {
  const std::vector<LayerPlan>& layers = driver_.rank().model().plan().layers;
  const auto is_counted = [](const LayerPlan& layer) {
    return !layer.drafter && layer.n_routed_experts > 0;
  };
  const auto num_layers = std::ranges::count_if(layers, is_counted);
  if (num_layers == 0) return;

  driver_.CountExperts(true);
  for (int step = 0; step < kCountedSteps; ++step) {
    Advance();
    const std::vector<std::vector<int32_t>> counts = driver_.rank().model().TakeExpertCounts();
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!is_counted(layers[i])) continue;
      // Of those, this rank is taken to hold its even share.
      const auto distinct =
          static_cast<double>(std::ssize(counts[i]) - std::ranges::count(counts[i], 0));
      const double held = 1.0 * layers[i].held_experts / layers[i].n_routed_experts;
      timing.experts_per_layer += distinct / kCountedSteps / num_layers;
      timing.routed_bytes_per_step += held * distinct / kCountedSteps * layers[i].expert_bytes;
    }
  }
  driver_.CountExperts(false);
}

// The first use of a kernel loads it, and the first use of host memory commits it.
void BenchDriver::WarmUp(int input_length) {
  const int two_chunks = 2 * driver_.rank().plan().limits.max_prefill_tokens;
  Add(RandomPrompt(std::min(input_length, two_chunks)));
  Prefill();
  CancelAll();
  driver_.FlushCache();
}

void BenchDriver::CancelAll() {
  for (size_t id = 0; id < num_generated_.size(); ++id) driver_.Cancel(RequestId{id});
  while (!driver_.idle()) driver_.Advance();
  driver_.TakeEvents();
  num_generated_.clear();
}

}  // namespace hadal
