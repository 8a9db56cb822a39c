#include "library/offline_model.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/validate.h"

namespace hadal {

Command ReadServeFlags(const std::string& model, std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"serve", "--model-path=" + model});
  std::optional<Command> command = ParseCommandLine(flags);
  if (!command) Fail(ErrorCode::kInvalidArgument, "the flags ask for help, not for a model");
  return *std::move(command);
}

namespace {

ServedModelOptions FetchForLibrary(const Command& command) {
  const ParallelOptions& parallel = command.model.engine.parallel;
  // Further ranks would be started as copies of the caller's program.
  if (parallel.tp_size > 1 && parallel.program.empty()) {
    Fail(ErrorCode::kUnsupported, "the library runs on one device; for --tp, use hadal serve");
  }
  if (parallel.node_rank > 0) {
    Fail(ErrorCode::kUnsupported, "--node-rank: on the other machines, use hadal serve");
  }
  SetLogLevel(command.log_level);
  for (const std::string& note : command.notes) Log(LogLevel::kInfo, "{}", note);
  ServedModelOptions options = FetchModel(command);
  // Batches keep the limit themselves. The engine also counts what was cancelled during its step.
  options.engine.max_queued_requests = std::numeric_limits<int>::max();
  return options;
}

}  // namespace

OfflineModel::OfflineModel(const Command& command)
    : num_places_(std::max(command.model.engine.max_queued_requests,
                           command.model.engine.max_running_requests.value_or(1))),
      served_(FetchForLibrary(command)),
      runner_(served_) {}

// Holds its request's places until the runner drops it, which a cancelled request also comes to.
class PromptBatch::Listener : public GenerationListener {
 public:
  // The caller holds the model's mutex.
  Listener(PromptBatch& batch, size_t index, int places)
      : model_(batch.model_), ended_(batch.ended_), index_(index), places_(places) {
    model_.num_taken_ += places_;
  }

  ~Listener() override {
    const std::scoped_lock lock(model_.mutex_);
    model_.num_taken_ -= places_;
    model_.changed_.notify_all();
  }

  void OnAccepted(std::span<const Choice>) override {}
  void OnUpdate(const Choice&, const ChoiceUpdate&) override {}

  void OnDone(std::span<const Choice> choices) override {
    const std::span<const int32_t> prompt = choices.front().prompt;
    Result result = {.index = index_,
                     .prompt = {prompt.begin(), prompt.end()},
                     .choices = {choices.begin(), choices.end()}};
    for (Choice& choice : result.choices) choice.prompt = {};
    End(std::move(result));
  }

  void OnError(const std::exception& error) override {
    const auto* ours = dynamic_cast<const Error*>(&error);
    End({.index = index_,
         .error = ours != nullptr ? *ours : Error(ErrorCode::kInternal, error.what())});
  }

 private:
  void End(Result result) {
    const std::scoped_lock lock(model_.mutex_);
    ended_->push_back(std::move(result));
    model_.changed_.notify_all();
  }

  OfflineModel& model_;
  std::shared_ptr<std::deque<Result>> ended_;
  size_t index_;
  int places_;
};

PromptBatch::PromptBatch(OfflineModel& model)
    : model_(model), ended_(std::make_shared<std::deque<Result>>()) {}

PromptBatch::~PromptBatch() {
  for (const auto& [index, cancel] : cancels_) cancel();
}

size_t PromptBatch::Add(GenerationRequest request) {
  HADAL_CHECK(request.prompts.size() == 1);
  const EngineInfo& info = model_.served_.engine().info();
  const ChoiceBuilder::Context context = {.context_length = info.context_length};
  Choice first;
  ValidateRequest(ChoiceBuilder(request, context, first).NextRequest(), info);
  waiting_.push_back(std::move(request));
  return num_started_ + waiting_.size() - 1;
}

std::optional<PromptBatch::Result> PromptBatch::Next(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::unique_lock lock(model_.mutex_);
  while (true) {
    while (CanStartAnother()) {
      GenerationRequest request = std::move(waiting_.front());
      waiting_.pop_front();
      const size_t index = num_started_++;
      auto listener = std::make_unique<Listener>(*this, index, request.samples_per_prompt);
      lock.unlock();
      cancels_[index] = model_.runner_.Start(std::move(request), std::move(listener));
      lock.lock();
    }
    if (!ended_->empty()) break;
    const auto has_news = [this] { return !ended_->empty() || CanStartAnother(); };
    if (!model_.changed_.wait_until(lock, deadline, has_news)) return std::nullopt;
  }
  Result result = std::move(ended_->front());
  ended_->pop_front();
  lock.unlock();
  cancels_.erase(result.index);
  return result;
}

bool PromptBatch::CanStartAnother() const {
  if (waiting_.empty()) return false;
  const int taken = model_.num_taken_;
  return taken == 0 || taken + waiting_.front().samples_per_prompt <= model_.num_places_;
}

}  // namespace hadal
