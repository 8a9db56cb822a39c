#include "engine/run/step_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <thread>
#include <utility>

#include "base/error.h"
#include "model/routing_tape.h"

namespace hadal {
namespace {

// Staging room for a step's page table entries and sampling settings, beside its inputs.
constexpr size_t kSmallUploadBytes = size_t{1} << 20;

// Kernels divide their work by the position limit, so a graph serves contexts up to a power of two.
constexpr unsigned kSmallestGraphContext = 2048;
constexpr size_t kMaxGraphs = 256;

int PaddedSequences(int count) {
  if (count <= 8) return count;
  if (count <= 32) return RoundUp(count, 4);
  return RoundUp(count, count <= 128 ? 8 : 16);
}

// In a graph, every attention group is padded to the size of the largest.
int MostDecoding(const Step& step) {
  int most = static_cast<int>(step.decode_slots.size());
  for (const GroupLoad& group : step.groups) most = std::max(most, group.num_decoding);
  return most;
}

size_t BytesOf(const Tensor& tensor) {
  return tensor.rows * tensor.stride * ElementBytes(tensor.dtype);
}

StepPart FirstPart(const StepShape& shape) {
  return shape.constrained ? StepPart::kLogits : StepPart::kWhole;
}

std::vector<LogitBias> BiasesOf(const Request& request) {
  std::vector<LogitBias> biases;
  biases.reserve(request.logit_bias.size());
  for (const auto& [token, bias] : request.logit_bias) biases.push_back({token, bias});
  if (request.min_tokens > 0) {
    // The row at the prompt's last position draws the first token.
    const int until = static_cast<int>(request.prompt.size()) - 1 + request.min_tokens;
    for (const int32_t token : request.stop_token_ids) {
      biases.push_back({token, -std::numeric_limits<float>::infinity(), until});
    }
  }
  return biases;
}

std::vector<int32_t> TokenCountsOf(const SlotStart& start, int64_t vocab_size) {
  std::vector<int32_t> counts(vocab_size);
  const std::vector<int32_t>& prompt = start.request->prompt;
  for (const int32_t token : prompt) {
    if (token >= 0) counts[token] = kSeenInPrompt;
  }
  for (const int32_t token : start.tokens.subspan(prompt.size())) counts[token] += kSeenInOutput;
  return counts;
}

// The negative ids of images are scored as `image_token_id`.
void WritePrefillInputs(const Step& step, const StepShape& shape, int32_t image_token_id,
                        const StepInputs& inputs) {
  std::ranges::copy(step.decode_slots, inputs.sequence_slots);
  std::iota(inputs.sample_rows, inputs.sample_rows + shape.num_decode_rows(), 0);
  int row = shape.num_decode_rows();
  int num_last = 0;
  for (const PrefillChunk& chunk : step.chunks) {
    for (int i = 0; i < chunk.num_tokens; ++i, ++row) {
      const int position = chunk.first_position + i;
      inputs.tokens[row] = std::max(chunk.tokens[position], kImageToken);
      inputs.slots[row] = chunk.slot;
      inputs.positions[row] = position;
      inputs.offsets[row] = i;
      inputs.idle_rows[row] = 0;
      // The device puts the sample after the last token.
      const int32_t next = position + 1 < std::ssize(chunk.tokens) ? chunk.tokens[position + 1] : 0;
      inputs.next_tokens[row] = next >= 0 ? next : image_token_id;
    }
    if (!chunk.is_last()) continue;
    inputs.sequence_slots[shape.num_decoding + num_last] = chunk.slot;
    inputs.last_rows[shape.num_decoding + num_last] = row - 1;
    inputs.sample_rows[shape.num_decode_rows() + num_last] = row - 1;
    inputs.last_positions[num_last] = inputs.positions[row - 1];
    ++num_last;
  }
}

// As an op, since a GPU's plain copy would wait behind those of experts, and the next step with it.
void CopyWords(Backend& backend, const Buffer& target, void* source, size_t bytes) {
  const auto words = [bytes](void* data) {
    return Tensor::Dense(data, DType::kI32, 1, static_cast<int64_t>(bytes / sizeof(int32_t)));
  };
  backend.CopyRows({.x = words(source), .out = words(target.get()), .count = 1});
}

}  // namespace

StepRunner::StepRunner(Backend& backend, Model& model, const StepLimits& limits,
                       const Options& options)
    : backend_(backend),
      model_(model),
      limits_(limits),
      options_(options),
      device_buffer_(backend.Allocate(
          StepMemory(PlaceholderAddress(), limits, model.config().vocab_size).bytes,
          MemoryKind::kDevice)),
      memory_(device_buffer_.get(), limits, model.config().vocab_size),
      upload_capacity_bytes_(memory_.input_bytes + kSmallUploadBytes),
      mask_staging_(backend.Allocate(BytesOf(memory_.masks), MemoryKind::kStaging)),
      prompt_numbers_(limits.max_sequences + 1),
      slot_images_(limits.max_sequences + 1) {
  if (const RoutingTape* tape = model.tape()) {
    tape_cursor_ = int64_t{model.options().sharding.group()} * tape->lap_tokens();
  }
  for (Frame& frame : frames_) {
    frame.uploads = backend.Allocate(upload_capacity_bytes_, MemoryKind::kStaging);
    frame.results = backend.Allocate(memory_.result_bytes, MemoryKind::kStaging);
    frame.pending = backend.Allocate(BytesOf(memory_.progress.pending), MemoryKind::kStaging);
    frame.done = backend.CreateEvent();
  }
  // Zeros would read as a repetition penalty.
  const SlotSampling idle_settings;
  backend.Copy(memory_.settings + kIdleSlot, &idle_settings, sizeof(idle_settings));
}

void StepRunner::Launch(const Step& step) {
  HADAL_CHECK(num_launched_ - num_waited_ < frames_.size());
  current_frame().uploaded_bytes = 0;
  const StepShape& shape = shape_ = ShapeOf(step);
  PlaceImages(step, shape_);
  HADAL_CHECK(shape.num_sampling() <= limits_.MaxSampling(shape.depth) &&
              shape.position_limit <= MaxPositions(limits_));

  for (const SlotStart& start : step.starts) prompt_numbers_[start.slot] = num_prompts_++;
  if (step.chunks.empty()) {
    UploadDecodeSlots(step, shape);
  } else {
    UploadInputs(step, shape);
  }
  for (const auto& [slot, first, pages] : step.page_updates) {
    HADAL_CHECK(first + std::ssize(pages) <= memory_.page_table.cols);
    Upload(memory_.page_table.Row<int32_t>(slot) + first, pages);
  }
  for (const SlotStart& start : step.starts) StartSlot(start);
  if (std::exchange(uploaded_least_chance_, step.least_chance) != step.least_chance) {
    Upload<float>(memory_.least_chance, {&step.least_chance, 1});
  }

  step_graphs_ = UsesGraph(step) ? GraphsFor(shape) : nullptr;
  if (step_graphs_ != nullptr) {
    step_graphs_->start->Launch();
  } else {
    Enqueue(shape, FirstPart(shape));
  }
  if (!shape.constrained) ReadBack();
}

SampleMasks StepRunner::BlankMasks() const {
  HADAL_CHECK(shape_.constrained && num_waited_ == num_launched_);
  return {.words = {reinterpret_cast<uint32_t*>(mask_staging_.get()),
                    BytesOf(memory_.masks) / sizeof(uint32_t)},
          .words_per_mask = static_cast<int>(memory_.masks.cols),
          .indices = std::vector<int32_t>(shape_.num_samples(), kNoMask)};
}

// While every constraint leaves its sequence free, there is nothing to upload.
void StepRunner::Resume(const SampleMasks& masks) {
  if (masks.num_masks > 0) {
    backend_.Copy(memory_.masks.data, masks.words.data(),
                  BytesOf(memory_.masks.Rows(0, masks.num_masks)));
  }
  if (masks.indices != uploaded_mask_indices_) {
    Upload<int32_t>(memory_.mask_indices, masks.indices);
    uploaded_mask_indices_ = masks.indices;
  }
  if (step_graphs_ != nullptr) {
    step_graphs_->rest->Launch();
  } else {
    Enqueue(shape_, StepPart::kSamples);
  }
  ReadBack();
}

void StepRunner::Enqueue(const StepShape& shape, StepPart part) {
  EnqueueStep(backend_, model_, memory_, shape, part);
}

void StepRunner::ReadBack() {
  Frame& frame = current_frame();
  const StepResults results(frame.results.get(), shape_);
  if (results.bytes > 0) CopyWords(backend_, frame.results, memory_.results, results.bytes);
  frame.output = results.View();
  if (shape_.constrained && limits_.max_drafts > 0) {
    const Tensor& pending = memory_.progress.pending;
    CopyWords(backend_, frame.pending, pending.data, BytesOf(pending));
    frame.output.pending = reinterpret_cast<const int32_t*>(frame.pending.get());
  }
  frame.done->Record();
  ++num_launched_;
}

StepOutput StepRunner::Wait() {
  HADAL_CHECK(num_waited_ < num_launched_);
  const Frame& frame = frames_[num_waited_++ % frames_.size()];
  if (ExpertStore* store = model_.store()) {
    do {
      store->Poll();
      std::this_thread::yield();  // The disk's threads have no cores of their own.
    } while (!frame.done->Poll());
  } else {
    frame.done->Wait();
  }
  return frame.output;
}

void StepRunner::DropGraphs() {
  backend_.Synchronize();
  graphs_.clear();
}

bool StepRunner::UsesGraph(const Step& step) const {
  return step.chunks.empty() && MostDecoding(step) <= options_.max_graph_sequences &&
         std::ranges::all_of(step.groups, std::logical_not(), &GroupLoad::num_prefill_tokens);
}

StepShape StepRunner::ShapeOf(const Step& step) const {
  StepShape shape{.num_decoding = static_cast<int>(step.decode_slots.size()),
                  .depth = step.depth,
                  .position_limit = step.position_limit,
                  .logprobs = step.logprobs,
                  .prompt_logprobs = step.prompt_logprobs,
                  .constrained = step.constrained,
                  .simulated_chance = options_.simulated_chance};
  if (UsesGraph(step)) {
    shape.num_decoding =
        std::min(PaddedSequences(MostDecoding(step)), limits_.MaxSampling(step.depth));
    const unsigned context = std::max<unsigned>(step.position_limit, kSmallestGraphContext);
    shape.position_limit = std::min<int>(std::bit_ceil(context), MaxPositions(limits_));
  } else {
    for (const auto& [num_decoding, num_prefill_tokens, num_last_chunks] : step.groups) {
      shape.group_rows.push_back(num_decoding * (step.depth + 1) + num_prefill_tokens);
      shape.group_sequences.push_back(num_decoding + num_last_chunks);
    }
  }
  int row = shape.num_decode_rows();
  for (const PrefillChunk& chunk : step.chunks) {
    shape.prefills.push_back({chunk.slot, row, chunk.num_tokens, chunk.first_position});
    if (limits_.skips_upper_layers) shape.needed_from.push_back(chunk.needed_from);
    if (chunk.num_scored > 0) shape.scored.push_back({row + chunk.first_scored, chunk.num_scored});
    if (chunk.is_last()) ++shape.num_last_chunks;
    row += chunk.num_tokens;
  }
  return shape;
}

void StepRunner::PlaceImages(const Step& step, StepShape& shape) {
  for (const SlotStart& start : step.starts) slot_images_[start.slot] = start.request->images;
  int row = shape.num_decode_rows();
  for (const PrefillChunk& chunk : step.chunks) {
    for (const auto& [first, image] : slot_images_[chunk.slot]) {
      const int begin = std::max(first, chunk.first_position);
      const int end = std::min(first + image->num_tokens, chunk.first_position + chunk.num_tokens);
      if (begin >= end) continue;
      shape.images.push_back({.image = image,
                              .first_in_span = begin - first,
                              .first_row = row + begin - chunk.first_position,
                              .count = end - begin});
    }
    if (chunk.is_last()) slot_images_[chunk.slot].clear();
    row += chunk.num_tokens;
  }
}

// Staging keeps the copy from waiting for the step in flight. What does not fit there may wait.
template <typename T>
void StepRunner::Upload(T* destination, std::span<const T> values) {
  if (values.empty()) return;
  Frame& frame = current_frame();
  const void* source = values.data();
  if (frame.uploaded_bytes + values.size_bytes() <= upload_capacity_bytes_) {
    source = std::memcpy(frame.uploads.get() + frame.uploaded_bytes, source, values.size_bytes());
    frame.uploaded_bytes += values.size_bytes();
  }
  backend_.Copy(destination, source, values.size_bytes());
}

// The first upload of its frame, written in place.
void StepRunner::UploadInputs(const Step& step, const StepShape& shape) {
  Frame& frame = current_frame();
  const StepInputs inputs(frame.uploads.get(), shape);
  HADAL_CHECK(frame.uploaded_bytes == 0 && inputs.bytes <= memory_.input_bytes);
  const std::optional<VisionConfig>& vision = model_.config().vision;
  WritePrefillInputs(step, shape, vision ? vision->geometry.token_id : 0, inputs);
  if (const RoutingTape* tape = model_.tape()) {
    for (int row = shape.num_decode_rows(); row < shape.num_rows(); ++row) {
      inputs.tape_rows[row] =
          tape->PromptRow(prompt_numbers_[inputs.slots[row]], inputs.positions[row]);
    }
  }
  backend_.Copy(memory_.inputs, frame.uploads.get(), inputs.bytes);
  frame.uploaded_bytes = inputs.bytes;
  uploaded_slots_.clear();
}

void StepRunner::UploadDecodeSlots(const Step& step, const StepShape& shape) {
  std::vector<int32_t> slots = step.decode_slots;
  slots.resize(shape.num_decoding, kIdleSlot);
  if (slots == uploaded_slots_) return;
  Upload<int32_t>(StepInputs(memory_.inputs, shape).sequence_slots, slots);
  uploaded_slots_ = std::move(slots);
}

void StepRunner::StartSlot(const SlotStart& start) {
  // The time of a prompt would show one tenant what text another has sent.
  if (!start.request->cache_salt.empty()) model_.StopKeepingTableRows();
  const SamplingParams& params = start.request->sampling;
  const std::vector<LogitBias> biases = BiasesOf(*start.request);
  const SlotSampling settings{.num_biases = static_cast<int32_t>(biases.size()),
                              .repetition_penalty = params.repetition_penalty,
                              .presence_penalty = params.presence_penalty,
                              .frequency_penalty = params.frequency_penalty,
                              .temperature = params.temperature,
                              .top_k = params.top_k,
                              .top_p = params.top_p,
                              .min_p = params.min_p,
                              .seed = *params.seed};
  const int32_t length = static_cast<int32_t>(start.tokens.size()) - 1;

  Upload<SlotSampling>(memory_.settings + start.slot, {&settings, 1});
  Upload<int32_t>(memory_.progress.lengths + start.slot, {&length, 1});
  Upload<LogitBias>(memory_.biases + start.slot * kMaxLogitBiases, biases);
  if (params.repetition_penalty != 1 || params.presence_penalty != 0 ||
      params.frequency_penalty != 0) {
    Upload<int32_t>(memory_.token_counts.Row<int32_t>(start.slot),
                    TokenCountsOf(start, memory_.token_counts.cols));
  }
  if (const RoutingTape* tape = model_.tape()) StartTape(*tape, start);
}

// A reply gets the next stretch of the tape, as long as it may become.
void StepRunner::StartTape(const RoutingTape& tape, const SlotStart& start) {
  const int64_t rows = tape.decode_rows();
  const auto first =
      static_cast<int32_t>(((tape_cursor_ - std::ssize(start.tokens)) % rows + rows) % rows);
  Upload<int32_t>(memory_.tape_starts + start.slot, {&first, 1});
  tape_cursor_ += std::clamp(*start.request->max_tokens - 1, 0, tape.lap_tokens());
}

// A shape runs as plain ops the first time. That loads its kernels outside a capture, and spares
// the capture of shapes that a changing batch only passes through.
const StepRunner::StepGraphs* StepRunner::GraphsFor(const StepShape& shape) {
  const GraphKey key{shape.num_decoding, shape.depth, shape.position_limit, shape.logprobs,
                     shape.constrained};
  if (graphs_.size() >= kMaxGraphs && !graphs_.contains(key)) DropGraphs();
  const auto [entry, is_new] = graphs_.try_emplace(key);
  if (is_new) return nullptr;
  StepGraphs& graphs = entry->second;
  if (graphs.start == nullptr) {
    const auto capture = [&](StepPart part) {
      return backend_.Capture([this, shape, part] { Enqueue(shape, part); });
    };
    graphs.start = capture(FirstPart(shape));
    if (shape.constrained) graphs.rest = capture(StepPart::kSamples);
  }
  return &graphs;
}

}  // namespace hadal
