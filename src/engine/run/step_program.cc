#include "engine/run/step_program.h"

#include <algorithm>
#include <vector>

#include "model/routing_tape.h"

namespace hadal {
namespace {

class StepProgram {
 public:
  StepProgram(Backend& backend, Model& model, const StepMemory& memory, const StepShape& shape)
      : backend_(backend),
        model_(model),
        memory_(memory),
        shape_(shape),
        in_(memory.inputs, shape),
        out_(memory.results, shape),
        batch_{.num_tokens = shape.num_rows(),
               .num_decode_tokens = shape.num_decode_rows(),
               .rows_per_decode = shape.depth + 1,
               .prefills = shape.prefills,
               .position_limit = shape.position_limit,
               .slots = in_.slots,
               .positions = in_.positions,
               .offsets = in_.offsets,
               .page_table = memory.page_table} {}

  void EnqueueLogits() {
    if (shape_.num_decoding > 0) BuildDecodeRows();
    model_.Forward(batch_, in_.tokens, shape_.group_rows,
                   {in_.tape_rows, IdleRows(), shape_.images, shape_.needed_from});
    ScorePrompts();
    if (shape_.num_samples() > 0) ComputeLogits();
  }

  void EnqueueSamples() {
    if (shape_.num_samples() > 0) DrawSamples();
    if (model_.plan().drafter.kind == DrafterKind::kNone) return;
    // The drafter's cache follows every step, so that drafting can start again at any time.
    model_.ExtendDrafter(batch_, NextTokens(), shape_.group_rows);
    if (shape_.depth > 0 && shape_.num_sampling() > 0) Draft();
  }

 private:
  // A lone row is never idle, which spares each layer a load.
  int32_t* IdleRows() const { return shape_.num_decode_rows() > 1 ? in_.idle_rows : nullptr; }

  void BuildDecodeRows() {
    const RoutingTape* tape = model_.tape();
    backend_.BuildRows({.num_sequences = shape_.num_decoding,
                        .sequence_slots = in_.sequence_slots,
                        .rows_per_sequence = batch_.rows_per_decode,
                        .progress = memory_.progress,
                        .tokens = in_.tokens,
                        .slots = in_.slots,
                        .positions = in_.positions,
                        .offsets = in_.offsets,
                        .tape_rows = tape != nullptr ? in_.tape_rows : nullptr,
                        .tape_starts = memory_.tape_starts,
                        .tape_length = tape != nullptr ? tape->decode_rows() : 0,
                        .idle_rows = IdleRows(),
                        .least_chance = memory_.least_chance});
  }

  void ScorePrompts() {
    const int tile_rows = static_cast<int>(memory_.logits.rows);
    int result_row = 0;
    for (const auto& [first, count] : shape_.scored) {
      for (int row = first; row < first + count; row += tile_rows) {
        const Tensor logits = memory_.logits.Rows(0, std::min(tile_rows, first + count - row));
        model_.LogitsOfRange(row, logits);
        Score(logits, in_.next_tokens + row, out_.prompt_scores, result_row);
        result_row += static_cast<int>(logits.rows);
      }
    }
  }

  void Score(const Tensor& logits, const int32_t* targets, const StepResults::Scores& scores,
             int first_row) {
    const auto top = [&](void* data, DType dtype) {
      return Tensor::Dense(data, dtype, 0, scores.num_top).Rows(first_row, logits.rows);
    };
    backend_.Logprobs({.logits = logits,
                       .targets = targets,
                       .target_logprobs = scores.logprobs + first_row,
                       .top_tokens = top(scores.top_tokens, DType::kI32),
                       .top_logprobs = top(scores.top_logprobs, DType::kF32)});
  }

  void ComputeLogits() {
    const Tensor logits = memory_.logits.Rows(0, shape_.num_samples());
    if (shape_.num_last_chunks == 0) {
      model_.LogitsOfRange(0, logits);
    } else {
      model_.Logits(in_.sample_rows, logits);
    }
  }

  void DrawSamples() {
    const Tensor logits = memory_.logits.Rows(0, shape_.num_samples());
    SampleAndAccept({.num_sequences = shape_.num_decoding,
                     .sequence_slots = in_.sequence_slots,
                     .rows_per_sequence = batch_.rows_per_decode,
                     .num_kept = out_.num_kept,
                     .last_rows = in_.last_rows,
                     .idle_rows = IdleRows(),
                     .num_verified = out_.num_verified},
                    0, in_.slots, in_.positions);
    // A slot starts with its length one short of its prompt, so a last chunk ends as a decode does.
    const int32_t* last_slots = in_.sequence_slots + shape_.num_decoding;
    SampleAndAccept({.num_sequences = shape_.num_last_chunks,
                     .sequence_slots = last_slots,
                     .num_kept = in_.unused,
                     .last_rows = in_.unused + shape_.num_last_chunks},
                    shape_.num_decode_rows(), last_slots, in_.last_positions);
    if (shape_.logprobs) Score(logits, out_.samples, out_.sample_scores, 0);
  }

  void SampleAndAccept(AcceptArgs accept, int first_sample, const int32_t* slots,
                       const int32_t* positions) {
    if (accept.num_sequences == 0) return;
    const int num_rows = accept.num_sequences * accept.rows_per_sequence;
    backend_.Sample({.logits = memory_.logits.Rows(first_sample, num_rows),
                     .slots = slots,
                     .positions = positions,
                     .rows_per_sequence = accept.rows_per_sequence,
                     .tokens = in_.tokens,
                     .settings = memory_.settings,
                     .biases = memory_.biases,
                     .token_counts = memory_.token_counts,
                     .sampled = out_.samples + first_sample,
                     .masks = shape_.constrained ? memory_.masks : Tensor(),
                     .mask_indices = memory_.mask_indices + first_sample});
    accept.sampled = out_.samples + first_sample;
    accept.progress = memory_.progress;
    accept.token_counts = memory_.token_counts;
    accept.simulated_chance = shape_.simulated_chance;
    backend_.Accept(accept);
  }

  const int32_t* NextTokens() {
    if (shape_.prefills.empty()) return out_.samples;
    backend_.CopyRows({.x = Tensor::Dense(out_.samples, DType::kI32, shape_.num_samples(), 1),
                       .out = Tensor::Dense(in_.next_tokens, DType::kI32, batch_.num_tokens, 1),
                       .count = shape_.num_samples(),
                       .out_rows = in_.sample_rows});
    return in_.next_tokens;
  }

  void Draft() {
    model_.Draft({.num_sequences = shape_.num_sampling(),
                  .sequence_slots = in_.sequence_slots,
                  .last_rows = in_.last_rows,
                  .num_drafts = shape_.depth,
                  .progress = memory_.progress,
                  .page_table = memory_.page_table,
                  .position_limit = shape_.position_limit,
                  .logits = memory_.logits.Rows(0, shape_.num_sampling() * shape_.depth),
                  .group_sequences = shape_.group_sequences});
  }

  Backend& backend_;
  Model& model_;
  const StepMemory& memory_;
  const StepShape& shape_;
  StepInputs in_;
  StepResults out_;
  Batch batch_;
};

// A step at the end of the context, with the whole prefill budget spread over `num_chunks`.
StepShape LargestShape(const StepLimits& limits, int depth, int num_decoding, int num_chunks) {
  StepShape shape{.num_decoding = num_decoding,
                  .depth = depth,
                  .position_limit = MaxPositions(limits),
                  .logprobs = kMaxTopLogprobs,
                  .prompt_logprobs = kMaxTopLogprobs};
  int row = shape.num_decode_rows();
  int budget = limits.max_prefill_tokens;
  for (int i = 0; i < num_chunks && budget > 0; ++i) {
    const int count = std::min(CeilDiv(budget, num_chunks - i), limits.context_length);
    shape.prefills.push_back({i + 1, row, count, limits.context_length - count});
    row += count;
    budget -= count;
  }
  if (!shape.prefills.empty()) {
    shape.scored = {{shape.num_decode_rows(), row - shape.num_decode_rows()}};
  }
  shape.num_last_chunks =
      std::min<int>(shape.prefills.size(), limits.MaxSampling(depth) - num_decoding);
  return shape;
}

}  // namespace

void EnqueueStep(Backend& backend, Model& model, const StepMemory& memory, const StepShape& shape,
                 StepPart part) {
  StepProgram program(backend, model, memory, shape);
  if (part != StepPart::kSamples) program.EnqueueLogits();
  if (part != StepPart::kLogits) program.EnqueueSamples();
}

size_t MeasureStepScratch(Backend& backend, Model& model, const StepLimits& limits) {
  const StepMemory memory(PlaceholderAddress(), limits, model.config().vocab_size);
  const int fewest_chunks =
      std::min(CeilDiv(limits.max_prefill_tokens, limits.context_length), limits.max_sequences);
  size_t bytes = model.MeasureImageScratch();
  for (int depth = 0; depth <= limits.max_drafts; ++depth) {
    for (const int num_decoding : {0, limits.MaxSampling(depth)}) {
      for (const int num_chunks : {0, fewest_chunks, limits.max_sequences}) {
        if (num_decoding + num_chunks == 0) continue;
        const StepShape shape = LargestShape(limits, depth, num_decoding, num_chunks);
        bytes = std::max(
            bytes, backend.MeasureScratch([&] { EnqueueStep(backend, model, memory, shape); }));
      }
    }
  }
  return bytes;
}

}  // namespace hadal
