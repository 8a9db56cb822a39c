// A model that generates for its own process, without HTTP: what the C++ and Python libraries
// share.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "server/generation_runner.h"

namespace hadal {

// The libraries take the flags of `hadal serve`. Throws Error.
Command ReadServeFlags(const std::string& model, std::vector<std::string> flags);

// Any thread may use it. It must outlive its batches.
class OfflineModel {
 public:
  // Fetches and loads the model. Throws Error.
  explicit OfflineModel(const Command& command);

  ServedModel& served() { return served_; }

 private:
  friend class PromptBatch;

  std::mutex mutex_;  // Also guards what each batch has finished.
  std::condition_variable changed_;
  const int num_places_;  // For choices in the engine, however large the batches are.
  int num_taken_ = 0;
  ServedModel served_;
  GenerationRunner runner_;
};

// Requests of one prompt each, which start as the engine has room. One thread at a time may use it.
class PromptBatch {
 public:
  struct Result {
    size_t index = 0;  // In the order of Add.
    std::vector<int32_t> prompt;
    std::vector<Choice> choices;  // Without their `prompt`. None with an error.
    std::optional<Error> error;
  };

  explicit PromptBatch(OfflineModel& model);
  // Cancels what has not finished.
  ~PromptBatch();
  PromptBatch(const PromptBatch&) = delete;
  PromptBatch& operator=(const PromptBatch&) = delete;

  // Returns its index. Throws Error if the engine would refuse it. Nothing runs until Next.
  size_t Add(GenerationRequest request);

  // A request that has ended, or nothing if none does in time.
  std::optional<Result> Next(std::chrono::milliseconds timeout);

 private:
  class Listener;

  bool CanStartAnother() const;

  OfflineModel& model_;
  std::deque<GenerationRequest> waiting_;
  size_t num_started_ = 0;
  std::map<size_t, std::function<void()>> cancels_;  // Of the running requests, by index.
  std::shared_ptr<std::deque<Result>> ended_;        // Listeners may outlive the batch.
};

}  // namespace hadal
