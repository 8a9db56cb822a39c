// `hadal batch`: answers a file of requests, with enough of them at once to keep the engine busy.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>
#include <variant>

#include "cli/batch/batch_files.h"
#include "cli/command.h"
#include "cli/local_call.h"
#include "server/generation_runner.h"

namespace hadal {
namespace {

constexpr std::chrono::seconds kBatchProgressInterval{5};

struct BatchOutcome {
  size_t request = 0;
  std::variant<Json, ApiError> result;
};

// From the runner's threads to the one that writes the file.
class OutcomeQueue {
 public:
  void Push(BatchOutcome outcome) {
    const std::lock_guard lock(mutex_);
    outcomes_.push_back(std::move(outcome));
    changed_.notify_one();
  }

  std::vector<BatchOutcome> TakeAll(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [this] { return !outcomes_.empty(); });
    return std::exchange(outcomes_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<BatchOutcome> outcomes_;
};

class BatchListener : public GenerationListener {
 public:
  BatchListener(size_t request, std::unique_ptr<ReplyWriter> writer,
                std::shared_ptr<OutcomeQueue> queue)
      : request_(request), writer_(std::move(writer)), queue_(std::move(queue)) {}

  void OnAccepted(std::span<const Choice> /*choices*/) override {}
  void OnUpdate(const Choice& /*choice*/, const ChoiceUpdate& /*update*/) override {}

  void OnDone(std::span<const Choice> choices) override {
    try {
      queue_->Push({request_, writer_->Whole(choices)});
    } catch (const std::exception& error) {
      OnError(error);
    }
  }

  void OnError(const std::exception& error) override {
    queue_->Push({request_, ToApiError(error)});
  }

 private:
  size_t request_;
  std::unique_ptr<ReplyWriter> writer_;
  std::shared_ptr<OutcomeQueue> queue_;
};

class BatchRun {
 public:
  BatchRun(const Command& command, BatchFiles& files)
      : files_(files),
        model_(FetchModel(command)),
        runner_(model_),
        waiting_(files.pending().begin(), files.pending().end()),
        max_open_(2 * model_.engine().info().max_running_requests) {}

  void Run() {
    Clock::time_point next_report = start_ + kBatchProgressInterval;
    while (!waiting_.empty() || num_open_ > 0) {
      while (!waiting_.empty() && num_open_ < max_open_) StartNext();
      for (const BatchOutcome& outcome : outcomes_->TakeAll(next_report)) Record(outcome);
      if (model_.engine().Health().failed) {
        Fail(ErrorCode::kUnavailable, "the engine has failed; run the batch again to go on");
      }
      if (Clock::now() < next_report) continue;
      ReportProgress();
      next_report = Clock::now() + kBatchProgressInterval;
    }
    ReportProgress();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void StartNext() {
    const size_t index = waiting_.front();
    waiting_.pop_front();
    if (num_open_++ == 0) alone_ = index;
    if (num_open_ > 1) alone_.reset();
    try {
      const BatchRequest request = files_.Read(index);
      GenerationCall call = ReadLocalCall(request.url, request.body, model_);
      runner_.Start(std::move(call.request),
                    std::make_unique<BatchListener>(index, std::move(call.writer), outcomes_));
    } catch (const std::exception& error) {
      outcomes_->Push({index, ToApiError(error)});
    }
  }

  void Record(const BatchOutcome& outcome) {
    --num_open_;
    const auto* error = std::get_if<ApiError>(&outcome.result);
    if (error == nullptr) {
      files_.RecordAnswer(outcome.request, std::get<Json>(outcome.result));
    } else if (error->status == 429 && alone_ != outcome.request) {
      // The batch itself has filled a queue, so it goes on with fewer at once.
      max_open_ = std::max(max_open_ - 1, 1);
      waiting_.push_front(outcome.request);
    } else {
      files_.RecordFailure(outcome.request, *error);
    }
  }

  void ReportProgress() const {
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    const int64_t num_left = std::ssize(waiting_) + num_open_;
    const int64_t num_ended = std::ssize(files_.pending()) - num_left;
    std::string estimate;
    if (num_ended > 0 && num_left > 0) {
      const auto left = static_cast<int64_t>(seconds * num_left / num_ended);
      estimate = fmt::format(", about {} min {} s left", left / 60, left % 60);
    }
    Log(LogLevel::kInfo, "{} of {} requests done, {:.0f} tokens/s{}", files_.num_lines() - num_left,
        files_.num_lines(), model_.engine().Stats().generated_tokens / seconds, estimate);
  }

  BatchFiles& files_;
  ServedModel model_;
  GenerationRunner runner_;
  const Clock::time_point start_ = Clock::now();
  std::shared_ptr<OutcomeQueue> outcomes_ = std::make_shared<OutcomeQueue>();
  std::deque<size_t> waiting_;
  int max_open_;
  int num_open_ = 0;
  std::optional<size_t> alone_;  // The open request, if no other has been open beside it.
};

}  // namespace

void RunBatch(const Command& command) {
  BatchFiles files(command.files.input, command.files.output);
  const int64_t num_kept = files.num_lines() - std::ssize(files.pending()) - files.num_failed();
  if (num_kept > 0) Log(LogLevel::kInfo, "resuming: {} requests are already answered", num_kept);
  if (!files.pending().empty()) BatchRun(command, files).Run();
  files.Finish();
  if (files.num_failed() > 0 && files.num_failed() == files.num_lines()) {
    Fail(ErrorCode::kInvalidArgument, "{}: no request could be answered", command.files.input);
  }
  Log(files.num_failed() > 0 ? LogLevel::kWarning : LogLevel::kInfo, "{}: {} answered, {} failed",
      command.files.output, files.num_lines() - files.num_failed(), files.num_failed());
}

}  // namespace hadal
