#include "server/generation_runner.h"

#include <algorithm>
#include <chrono>
#include <stop_token>
#include <utility>
#include <vector>

#include "server/event_inbox.h"
#include "text/grammar/interruption.h"

namespace hadal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kOutputThreads = 4;
constexpr int kMaxOutputThreads = 32;
constexpr int kPlannerThreads = 1;
constexpr int kMaxPlannerThreads = 8;
constexpr int kGrammarThreads = 2;
constexpr int kMaxGrammarThreads = 256;
// Each further sample of a prompt has its own copy, of 8 bytes a token in the engine.
constexpr int64_t kMaxCopiedTokens = 32'000'000;
constexpr int64_t kMaxCopiedTokensOfAll = 4 * kMaxCopiedTokens;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

Outcome OutcomeOf(StopReason reason) {
  if (reason == StopReason::kRepetition) return Outcome::kRepetition;
  return reason == StopReason::kLength ? Outcome::kLength : Outcome::kStop;
}

}  // namespace

// Its state is touched only on its strand, but for the inbox and the stop source.
class GenerationRunner::Generation : public std::enable_shared_from_this<Generation> {
 public:
  using Task = std::function<void(Generation&)>;

  Generation(GenerationRunner& owner, GenerationRequest request,
             std::unique_ptr<GenerationListener> listener)
      : owner_(owner),
        request_(std::move(request)),
        listener_(std::move(listener)),
        strand_(std::make_shared<Strand>(owner.workers_)) {}

  // Returns a function that runs a task on the strand, unless the generation is over by then.
  auto Poster() {
    return [strand = strand_, weak = weak_from_this()](Task task) {
      strand->Post([weak, task = std::move(task)] {
        if (const std::shared_ptr<Generation> self = weak.lock()) self->Run(task);
      });
    };
  }

  // Any thread may call the function. It takes effect before the tasks that are already waiting.
  std::function<void()> Canceller() {
    return [stop = stop_, post = Poster()]() mutable {
      stop.request_stop();
      post([](Generation&) {});
    };
  }

  // Gets the grammar, if the request needs one, and begins.
  void Prepare() {
    CountCopies();
    choices_.resize(request_.prompts.size() * request_.samples_per_prompt);
    for (int i = 0; i < std::ssize(choices_); ++i) {
      choices_[i].index = i;
      choices_[i].prompt_index = i / request_.samples_per_prompt;
      sequences_.push_back({.builder = ChoiceBuilder(request_, owner_.context_, choices_[i])});
    }
    if (!request_.unplanned_format) return GetGrammar(request_.constraint);
    Delegate(owner_.planners_, [](const Generation& waiting) -> Task {
      return [plan = waiting.PlanSlowly()](Generation& self) { self.GetGrammar(plan); };
    });
  }

  void GetGrammar(std::optional<ConstraintPlan> plan) {
    plan_ = std::move(plan);
    if (!plan_) return Begin(nullptr);
    if (owner_.constraints_->IsReady(*plan_)) return Begin(AwaitGrammar());
    Delegate(owner_.grammar_workers_, [](const Generation& waiting) -> Task {
      return [grammar = waiting.AwaitGrammar()](Generation& self) { self.Begin(grammar); };
    });
  }

  void Begin(std::shared_ptr<const Grammar> grammar) {
    grammar_ = std::move(grammar);
    for (const Choice& choice : choices_) {
      if (!sequences_[choice.index].aborted) Submit(choice.index);
    }
    accepted_ = true;
    listener_->OnAccepted(choices_);
    ReportAborted();
  }

  void Abort(const std::optional<std::string>& id) {
    for (const Choice& choice : choices_) {
      if (!id || listener_->IdOf(choice) == *id) sequences_[choice.index].aborted = true;
    }
    if (accepted_) return ReportAborted();
    // Then its grammar is no longer needed.
    if (std::ranges::all_of(sequences_, &Sequence::aborted)) Begin(nullptr);
  }

  void Fail(const std::exception& error) {
    End(Outcome::kError);
    listener_->OnError(error);
  }

  // Choices that have not finished are counted under `outcome`.
  void End(Outcome outcome) {
    over_ = true;
    owner_.copied_tokens_ -= std::exchange(copied_tokens_, 0);
    stop_.request_stop();
    for (Sequence& sequence : sequences_) {
      if (sequence.engine_request && accepted_) owner_.metrics_.CountFinish(outcome);
      Withdraw(sequence);
    }
    const std::lock_guard lock(owner_.mutex_);
    owner_.running_.erase(this);
  }

 private:
  struct Sequence {
    ChoiceBuilder builder;
    std::optional<RequestId> engine_request;
    int num_withdrawn = 0;  // Tells the events of a withdrawn request from those of the next.
    Clock::time_point last_token;
    bool aborted = false;
  };

  void Run(const Task& task) {
    if (over_) return;
    if (stop_.stop_requested()) return End(Outcome::kAbort);
    try {
      task(*this);
    } catch (const std::exception& error) {
      Fail(error);
    }
  }

  void CountCopies() {
    for (const Prompt& prompt : request_.prompts) {
      copied_tokens_ += std::ssize(prompt.tokens) * (request_.samples_per_prompt - 1);
    }
    const int64_t of_all = owner_.copied_tokens_ += copied_tokens_;
    if (copied_tokens_ > kMaxCopiedTokens) {
      throw Error(
          ErrorCode::kInvalidArgument,
          fmt::format(
              "the further samples of these prompts have {} tokens, and the limit is {}; lower n",
              copied_tokens_, kMaxCopiedTokens));
    }
    if (copied_tokens_ > 0 && of_all > kMaxCopiedTokensOfAll) {
      throw Error(ErrorCode::kOverloaded,
                  "too many samples of long prompts are open; try again later");
    }
  }

  // Runs `work` off the strand, and then the task that it gives on the strand.
  void Delegate(Workers& workers, Task (*work)(const Generation&)) {
    workers.Post([work, weak = weak_from_this(), post = Poster()] {
      const std::shared_ptr<const Generation> waiting = weak.lock();
      if (waiting == nullptr) return;
      try {
        post(work(*waiting));
      } catch (const std::exception&) {
        post([error = std::current_exception()](Generation&) { std::rethrow_exception(error); });
      }
    });
  }

  std::optional<ConstraintPlan> PlanSlowly() const {
    static thread_local bool is_lowered = false;
    if (!std::exchange(is_lowered, true)) LowerThreadPriority();
    std::optional<ConstraintPlan> plan;
    RunInterruptibly(
        [&] {
          plan = PlanConstraint(*owner_.context_.tokenizer, request_.prompts.front().reply,
                                *request_.unplanned_format);
        },
        [&](size_t) {
          if (stop_.stop_requested())
            throw Error(ErrorCode::kUnavailable, "the request was cancelled");
        });
    return plan;
  }

  std::shared_ptr<const Grammar> AwaitGrammar() const {
    return owner_.constraints_->Prepare(*plan_, stop_.get_token());
  }

  void Submit(int index) {
    Sequence& sequence = sequences_[index];
    auto on_event = [inbox = inbox_, post = Poster(), index,
                     attempt = sequence.num_withdrawn](RequestEvent event) {
      if (inbox->Put({index, attempt, std::move(event)})) post(&Generation::ReadInbox);
    };
    Request request = sequence.builder.NextRequest();
    if (choices_.size() > 1) request.origin = origin_;
    if (grammar_ != nullptr) {
      request.constraint = owner_.constraints_->Start(*plan_, *grammar_, choices_[index].tokens);
    }
    sequence.engine_request = owner_.engine_.Submit(std::move(request), on_event);
  }

  void Withdraw(Sequence& sequence) {
    if (sequence.engine_request) owner_.engine_.Cancel(*sequence.engine_request);
    sequence.engine_request.reset();
    ++sequence.num_withdrawn;
  }

  void ReadInbox() {
    for (EventInbox::Item& item : inbox_->Take()) {
      if (stop_.stop_requested()) return;
      if (item.attempt != sequences_[item.choice].num_withdrawn) continue;
      OnEvent(item.choice, std::move(item.event));
    }
  }

  void ReportAborted() {
    for (const Choice& choice : choices_) {
      Sequence& sequence = sequences_[choice.index];
      if (choice.stop || !sequence.aborted) continue;
      Withdraw(sequence);
      ChoiceUpdate update;
      sequence.builder.Abort(update);
      owner_.metrics_.CountFinish(Outcome::kAbort);
      Report(choice, update);
    }
  }

  void OnEvent(int index, RequestEvent event) {
    if (event.error) return Fail(*event.error);
    if (event.finish_reason == FinishReason::kCancelled) {
      return Fail(Error(ErrorCode::kUnavailable, "the engine is shutting down"));
    }
    Sequence& sequence = sequences_[index];
    const double queue_seconds = event.queue_seconds;
    ChoiceUpdate update;
    const ChoiceBuilder::Next next = sequence.builder.Consume(std::move(event), update);
    if (next != ChoiceBuilder::Next::kContinue) Withdraw(sequence);
    if (next == ChoiceBuilder::Next::kRestart) Submit(index);
    Measure(choices_[index], update, queue_seconds);
    Report(choices_[index], update);
  }

  void Report(const Choice& choice, const ChoiceUpdate& update) {
    listener_->OnUpdate(choice, update);
    if (choice.stop && ++num_finished_ == choices_.size()) {
      End(Outcome::kStop);
      listener_->OnDone(choices_);
    }
  }

  void Measure(const Choice& choice, const ChoiceUpdate& update, double queue_seconds) {
    RequestMetrics& metrics = owner_.metrics_;
    const Clock::time_point now = Clock::now();
    const double elapsed = Seconds(now - start_);
    const double gap = Seconds(now - std::exchange(sequences_[choice.index].last_token, now));
    if (update.first) {
      metrics.queue_time.Observe(queue_seconds);
      metrics.time_to_first_token.Observe(elapsed);
    } else {
      metrics.inter_token_latency.Observe(gap);
    }
    if (!choice.stop) return;
    const Usage& usage = choice.usage;
    metrics.CountFinish(OutcomeOf(*choice.stop));
    metrics.request_latency.Observe(elapsed);
    metrics.prompt_tokens.Observe(usage.prompt_tokens);
    metrics.generation_tokens.Observe(usage.completion_tokens);
  }

  GenerationRunner& owner_;
  const uint64_t origin_ = ++owner_.num_started_;
  const GenerationRequest request_;
  const std::unique_ptr<GenerationListener> listener_;
  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<EventInbox> inbox_ = std::make_shared<EventInbox>();
  std::stop_source stop_;  // Requested once it is cancelled or over.
  const Clock::time_point start_ = Clock::now();
  std::optional<ConstraintPlan> plan_;
  std::shared_ptr<const Grammar> grammar_;
  std::vector<Choice> choices_;
  std::vector<Sequence> sequences_;  // One for each choice.
  int64_t copied_tokens_ = 0;
  size_t num_finished_ = 0;
  bool accepted_ = false;
  bool over_ = false;
};

GenerationRunner::GenerationRunner(ServedModel& model)
    : engine_(model.engine()),
      context_{.context_length = engine_.info().context_length},
      planners_(kPlannerThreads, kMaxPlannerThreads),
      grammar_workers_(kGrammarThreads, kMaxGrammarThreads),
      workers_(std::make_shared<Workers>(kOutputThreads, kMaxOutputThreads)) {
  if (!model.has_tokenizer()) return;
  context_.tokenizer = &model.tokenizer();
  context_.end_of_thinking = model.encoder().EndOfThinkingToken();
  constraints_.emplace(model.tokenizer(), engine_.info().vocab_size, engine_.info().eos_token_ids);
}

GenerationRunner::~GenerationRunner() {
  workers_->Stop();
  for (const auto& [key, generation] : std::exchange(running_, {})) {
    generation->End(Outcome::kAbort);
  }
  planners_.Stop();
  grammar_workers_.Stop();
}

std::function<void()> GenerationRunner::Start(GenerationRequest request,
                                              std::unique_ptr<GenerationListener> listener) {
  const auto generation =
      std::make_shared<Generation>(*this, std::move(request), std::move(listener));
  // Under the lock, so that no abort comes before it.
  const std::lock_guard lock(mutex_);
  running_.emplace(generation.get(), generation);
  generation->Poster()(&Generation::Prepare);
  return generation->Canceller();
}

void GenerationRunner::Abort(const std::optional<std::string>& id) {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, generation] : running_) {
    generation->Poster()([id](Generation& self) { self.Abort(id); });
  }
}

void GenerationRunner::FailAll(const Error& error) {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, generation] : running_) {
    generation->Poster()([error](Generation& self) { self.Fail(error); });
  }
}

}  // namespace hadal
