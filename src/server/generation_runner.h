// Runs GenerationRequests on a model and reports to their listeners, on threads of its own so that
// the engine's thread only hands tokens over. Any thread may call it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "server/choice_builder.h"
#include "server/generation.h"
#include "server/metrics.h"
#include "server/served_model.h"
#include "server/workers.h"

namespace hadal {

class GenerationRunner {
 public:
  explicit GenerationRunner(ServedModel& model);
  // Cancels what is still running, without telling the listeners.
  ~GenerationRunner();

  // Returns a function that cancels the generation, which may be called at any time.
  std::function<void()> Start(GenerationRequest request,
                              std::unique_ptr<GenerationListener> listener);

  // Ends the choices with this id, or all, with what they have so far.
  void Abort(const std::optional<std::string>& id);

  // Ends every generation that has been started with `error`.
  void FailAll(const Error& error);

  const RequestMetrics& metrics() const { return metrics_; }

 private:
  class Generation;

  Engine& engine_;
  ChoiceBuilder::Context context_;
  RequestMetrics metrics_;
  std::optional<Constraints> constraints_;  // If the model has a tokenizer.
  Workers planners_;                        // For schemas that are slow to turn into grammars.
  Workers grammar_workers_;                 // They wait for grammars, so that nothing else does.
  // Shared with the engine's callbacks, which may outlive the runner.
  std::shared_ptr<Workers> workers_;
  std::atomic<uint64_t> num_started_ = 0;
  std::atomic<int64_t> copied_tokens_ = 0;  // For the further samples of open requests.
  std::mutex mutex_;
  std::map<const Generation*, std::shared_ptr<Generation>> running_;
};

}  // namespace hadal
