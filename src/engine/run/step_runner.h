// Carries out the scheduler's steps on a back end. It is used by the thread that uses the back end.
//
// A decode step whose sequences are those of the previous one costs the host a graph launch and one
// small copy back. Up to two steps may be in flight.
//
// Launch takes a constrained step only as far as its logits, and Resume launches the rest.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "backend/backend.h"
#include "engine/run/step_buffers.h"
#include "engine/run/step_program.h"
#include "engine/step.h"
#include "model/model.h"

namespace hadal {

class StepRunner {
 public:
  struct Options {
    int max_graph_sequences = 0;  // Pure decode steps of up to this many run as graphs.
    float simulated_chance = -1;  // As in AcceptArgs.
  };

  StepRunner(Backend& backend, Model& model, const StepLimits& limits, const Options& options);

  void Launch(const Step& step);
  // These two need every earlier step to have been waited for.
  SampleMasks BlankMasks() const;
  void Resume(const SampleMasks& masks);

  // Waits for the oldest step in flight, and meanwhile lets the model's store move experts. Its
  // output lasts until the next Launch.
  StepOutput Wait();

  // For when the model will enqueue other ops than it did.
  void DropGraphs();

 private:
  // The host memory of one step in flight.
  struct Frame {
    Buffer uploads;
    size_t uploaded_bytes = 0;
    Buffer results;
    Buffer pending;
    std::unique_ptr<Event> done;
    StepOutput output;
  };

  // Sequences, depth, position limit, logprobs and whether it is constrained.
  using GraphKey = std::tuple<int, int, int, std::optional<int>, bool>;

  struct StepGraphs {
    std::unique_ptr<Graph> start;
    std::unique_ptr<Graph> rest;  // Of a constrained step.
  };

  Frame& current_frame() { return frames_[num_launched_ % frames_.size()]; }
  bool UsesGraph(const Step& step) const;
  StepShape ShapeOf(const Step& step) const;
  void PlaceImages(const Step& step, StepShape& shape);

  template <typename T>
  void Upload(T* destination, std::span<const T> values);
  void UploadInputs(const Step& step, const StepShape& shape);
  void UploadDecodeSlots(const Step& step, const StepShape& shape);
  void StartSlot(const SlotStart& start);
  void StartTape(const RoutingTape& tape, const SlotStart& start);
  const StepGraphs* GraphsFor(const StepShape& shape);
  void Enqueue(const StepShape& shape, StepPart part);
  void ReadBack();

  Backend& backend_;
  Model& model_;
  StepLimits limits_;
  Options options_;
  Buffer device_buffer_;
  StepMemory memory_;
  size_t upload_capacity_bytes_;
  std::array<Frame, 2> frames_;
  uint64_t num_launched_ = 0;
  uint64_t num_waited_ = 0;
  std::vector<int32_t> uploaded_slots_;  // The device's sequence_slots, after a pure decode step.
  std::map<GraphKey, StepGraphs> graphs_;
  Buffer mask_staging_;
  float uploaded_least_chance_ = 0;
  std::vector<int32_t> uploaded_mask_indices_;
  // With a tape: the tokens that replies have been given, and the number of each slot's prompt.
  int64_t tape_cursor_ = 0;
  int64_t num_prompts_ = 0;
  std::vector<int64_t> prompt_numbers_;
  std::vector<std::vector<ImageSpan>> slot_images_;  // Until the slot's prompt is computed.
  // Of the step that is being launched.
  StepShape shape_;
  const StepGraphs* step_graphs_ = nullptr;
};

}  // namespace hadal
