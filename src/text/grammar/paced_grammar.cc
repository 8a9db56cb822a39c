#include "text/grammar/paced_grammar.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <new>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "text/grammar/interruption.h"

namespace hadal {
namespace {

using std::chrono::nanoseconds;

constexpr auto kLaneIdleTime = std::chrono::seconds(1);

// Of all models, whose engines share the machine's cores.
std::atomic<int> num_matchers_in_use = 0;

// Runs `work` and adds its processor time to `spent`. Returns false if it was ended, because that
// would have passed `limit`.
bool RunWithin(nanoseconds limit, nanoseconds& spent, const std::stop_token& stop,
               const std::function<void()>& work) {
  struct OutOfTime {};
  const nanoseconds start = ThreadTime();
  // The processor's clock takes a system call, and cannot run faster than the wall's.
  auto next_look = std::chrono::steady_clock::now() + (limit - spent);
  bool finished = true;
  try {
    RunInterruptibly(work, [&](size_t) {
      if (stop.stop_requested()) Fail(ErrorCode::kUnavailable, "the request was cancelled");
      const auto now = std::chrono::steady_clock::now();
      if (now < next_look) return;
      const nanoseconds left = limit - spent - (ThreadTime() - start);
      if (left.count() <= 0) throw OutOfTime();
      next_look = now + left;
    });
  } catch (const OutOfTime&) {
    finished = false;
  } catch (const std::bad_alloc&) {
    Fail(ErrorCode::kOutOfMemory, "there is no memory left to follow the grammar");
  }
  spent += ThreadTime() - start;
  return finished;
}

// The time that one request has left for its grammar. Any thread may use it.
class TimeAccount {
 public:
  explicit TimeAccount(const PaceLimits& limits) : limits_(limits), saved_(limits.most_saved) {}

  nanoseconds Add(nanoseconds time) {
    const std::lock_guard lock(mutex_);
    return saved_ = std::min(saved_ + time, limits_.most_saved);
  }

  // Returns the time that `work` took.
  nanoseconds Spend(nanoseconds earned, const std::stop_token& stop,
                    const std::function<void()>& work) {
    nanoseconds spent{0};
    const bool finished = RunWithin(Add(earned), spent, stop, work);
    if (Add(-spent).count() < 0 || !finished) {
      Fail(ErrorCode::kInvalidArgument,
           "the grammar takes over {} ms a token to follow; make it less ambiguous",
           std::chrono::duration<double, std::milli>(limits_.earned_by_mask).count());
    }
    return spent;
  }

 private:
  const PaceLimits limits_;
  std::mutex mutex_;
  nanoseconds saved_;
};

// Runs tasks in order, on a thread that exists only while there are some. Nobody waits for it, so
// tasks own what they use.
class MaskLane : public std::enable_shared_from_this<MaskLane> {
 public:
  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    try {
      if (!has_thread_) std::thread([self = shared_from_this()] { self->Work(); }).detach();
    } catch (const std::system_error&) {
      Fail(ErrorCode::kOverloaded, "no thread could be started to follow the grammar");
    }
    has_thread_ = true;
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

 private:
  void Work() {
    LowerThreadPriority();
    std::unique_lock lock(mutex_);
    while (posted_.wait_for(lock, kLaneIdleTime, [this] { return !tasks_.empty(); })) {
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
    has_thread_ = false;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  bool has_thread_ = false;
};

// What the choices of one request have in common.
struct PacedRequest {
  PacedRequest(std::shared_ptr<const Grammar> compiled, size_t words, const PaceLimits& pace)
      : grammar(std::move(compiled)), mask_words(words), limits(pace), account(pace) {}

  nanoseconds EarnedByMask() const {
    return limits.earned_by_mask / std::max(num_in_use.load(), 1);
  }

  const std::shared_ptr<const Grammar> grammar;
  const size_t mask_words;
  const PaceLimits limits;
  TimeAccount account;
  const std::shared_ptr<MaskLane> lane = std::make_shared<MaskLane>();
  std::atomic<int> num_in_use = 0;
  // Once one choice has held its caller to the limit, the others may not try for a while.
  std::atomic<std::chrono::steady_clock::time_point> barred_until;
};

// A plain matcher, which may lag behind the reply.
struct LaggingMatcher {
  std::unique_ptr<TokenConstraint> matcher;  // Null at first, and after an interruption.
  size_t num_tokens = 0;

  void Begin(const Grammar& grammar) {
    if (matcher == nullptr) matcher = grammar.NewMatcher();
  }

  void Follow(int32_t token) {
    if (!matcher->Accept(token)) {
      Fail(ErrorCode::kInvalidArgument, "the reply so far does not fit the grammar");
    }
    ++num_tokens;
  }
};

// The masks for one step. The lane has all of it until `done`.
struct MaskJob {
  LaggingMatcher lagging;
  std::vector<int32_t> unfollowed;
  std::vector<int32_t> drafts;
  std::stop_source stop;

  // The next mask, and one after each draft that is allowed. An empty one allows any token.
  std::vector<std::vector<uint32_t>> masks;
  nanoseconds spent{0};
  std::exception_ptr error;
  std::atomic<bool> done = false;

  void Run(PacedRequest& request) {
    try {
      MakeMasks(request);
    } catch (...) {
      error = std::current_exception();
    }
    done = true;
  }

  void MakeMasks(PacedRequest& request) {
    const auto spend = [&](nanoseconds earned, const std::function<void()>& work) {
      if (stop.stop_requested()) Fail(ErrorCode::kUnavailable, "the request was cancelled");
      spent += request.account.Spend(earned, stop.get_token(), work);
    };
    const nanoseconds earned_by_token = request.limits.earned_by_token;
    spend(earned_by_token, [&] { lagging.Begin(*request.grammar); });
    for (const int32_t token : unfollowed) spend(earned_by_token, [&] { lagging.Follow(token); });
    for (bool allowed = true; allowed;) {
      std::vector<uint32_t>& mask = masks.emplace_back(request.mask_words);
      spend(request.EarnedByMask(), [&] {
        if (!lagging.matcher->FillMask(mask)) mask.clear();
        allowed =
            masks.size() <= drafts.size() && lagging.matcher->Accept(drafts[masks.size() - 1]);
      });
    }
    lagging.matcher->Rollback(static_cast<int>(masks.size()) - 1);
  }
};

class PacedMatcher final : public TokenConstraint {
 public:
  explicit PacedMatcher(std::shared_ptr<PacedRequest> request) : request_(std::move(request)) {}

  ~PacedMatcher() override {
    if (running_ != nullptr) running_->stop.request_stop();
    if (!in_use_) return;
    --request_->num_in_use;
    --num_matchers_in_use;
  }

  bool FillMask(std::span<uint32_t> mask) override {
    if (const std::vector<uint32_t>* prepared = PreparedMask()) {
      std::copy_n(prepared->begin(), std::min(prepared->size(), mask.size()), mask.begin());
      return !prepared->empty();
    }
    bool is_written = false;
    if (!TryHere([&] { is_written = lagging_.matcher->FillMask(mask); })) throw MaskIsLate();
    request_->account.Add(request_->EarnedByMask());
    NoteCost(std::exchange(spent_here_, {}));
    return is_written;
  }

  bool Accept(int32_t token) override {
    bool allowed = true;
    if (const std::vector<uint32_t>* mask = PreparedMask()) {
      const auto word = static_cast<size_t>(token / 32);
      allowed = mask->empty() || (word < mask->size() && ((*mask)[word] >> token % 32 & 1) != 0);
    } else if (TryHere([&] { allowed = lagging_.matcher->Accept(token); })) {
      if (allowed) ++lagging_.num_tokens;
    } else {
      allowed = true;
    }
    if (allowed) tokens_.push_back(token);
    return allowed;
  }

  void Rollback(int num_tokens) override {
    tokens_.resize(tokens_.size() - num_tokens);
    if (lagging_.num_tokens <= tokens_.size()) return;
    lagging_.matcher->Rollback(static_cast<int>(lagging_.num_tokens - tokens_.size()));
    lagging_.num_tokens = tokens_.size();
  }

  bool IsSlow() const override { return is_late_ || is_costly_; }

  bool Prepare(std::span<const int32_t> drafts) override {
    if (running_ != nullptr && !running_->done) return false;
    if (running_ != nullptr) Collect();
    if (prepared_ != nullptr && prepared_length_ == tokens_.size() &&
        std::ranges::mismatch(drafts, prepared_->drafts).in1 == drafts.end()) {
      return true;
    }
    MarkInUse();
    const auto job = std::make_shared<MaskJob>();
    job->unfollowed.assign(tokens_.begin() + lagging_.num_tokens, tokens_.end());
    job->drafts.assign(drafts.begin(), drafts.end());
    job->lagging = std::exchange(lagging_, {});
    is_late_ = true;
    request_->lane->Post([job, request = request_] { job->Run(*request); });
    running_ = job;
    return false;
  }

 private:
  void MarkInUse() {
    if (std::exchange(in_use_, true)) return;
    ++request_->num_in_use;
    ++num_matchers_in_use;
  }

  // Catches up and runs `work` on the caller's thread, unless that takes too long.
  bool TryHere(const std::function<void()>& work) {
    MarkInUse();
    const nanoseconds limit = request_->limits.longest_hold;
    const bool is_barred = std::chrono::steady_clock::now() < request_->barred_until.load();
    if (spent_here_ >= limit || is_barred) is_late_ = true;
    if (is_late_) return false;
    is_late_ = !RunWithin(limit, spent_here_, {}, [&] {
      lagging_.Begin(*request_->grammar);
      while (lagging_.num_tokens < tokens_.size()) lagging_.Follow(tokens_[lagging_.num_tokens]);
      work();
    });
    if (!is_late_) return true;
    lagging_ = {};
    request_->barred_until = std::chrono::steady_clock::now() + 4 * limit;
    return false;
  }

  void Collect() {
    if (running_->error) std::rethrow_exception(running_->error);
    prepared_ = std::exchange(running_, nullptr);
    lagging_ = std::move(prepared_->lagging);
    prepared_length_ = lagging_.num_tokens;
    is_late_ = false;
    spent_here_ = {};
    NoteCost(prepared_->spent / prepared_->masks.size());
  }

  // Null unless the reply stands where the latest job has made one.
  const std::vector<uint32_t>* PreparedMask() const {
    if (prepared_ == nullptr || tokens_.size() < prepared_length_) return nullptr;
    const std::span drafts = std::span(tokens_).subspan(prepared_length_);
    if (drafts.size() >= prepared_->masks.size()) return nullptr;
    const bool foreseen = std::equal(drafts.begin(), drafts.end(), prepared_->drafts.begin());
    return foreseen ? &prepared_->masks[drafts.size()] : nullptr;
  }

  void NoteCost(nanoseconds mask_time) {
    usual_mask_time_ = (3 * usual_mask_time_ + mask_time) / 4;
    const PaceLimits& limits = request_->limits;
    is_costly_ = usual_mask_time_ >
                 std::max(limits.always_quick, limits.quick_step / num_matchers_in_use.load());
  }

  const std::shared_ptr<PacedRequest> request_;
  std::vector<int32_t> tokens_;
  LaggingMatcher lagging_;  // A running job has it.
  bool in_use_ = false;

  nanoseconds spent_here_{0};  // Since the latest mask.
  nanoseconds usual_mask_time_{0};
  bool is_costly_ = false;
  bool is_late_ = false;  // Nothing is tried here until a job has finished.

  std::shared_ptr<MaskJob> running_;
  std::shared_ptr<MaskJob> prepared_;
  size_t prepared_length_ = 0;  // Tokens before the first of its masks.
};

class PacedGrammar final : public Grammar {
 public:
  explicit PacedGrammar(std::shared_ptr<PacedRequest> request) : request_(std::move(request)) {}

  std::unique_ptr<TokenConstraint> NewMatcher() const override {
    return std::make_unique<PacedMatcher>(request_);
  }
  size_t memory_bytes() const override { return request_->grammar->memory_bytes(); }

 private:
  std::shared_ptr<PacedRequest> request_;
};

}  // namespace

std::shared_ptr<const Grammar> PaceGrammar(std::shared_ptr<const Grammar> grammar,
                                           size_t mask_words, const PaceLimits& limits) {
  return std::make_shared<PacedGrammar>(
      std::make_shared<PacedRequest>(std::move(grammar), mask_words, limits));
}

bool AcceptInTime(TokenConstraint& constraint, std::span<const int32_t> tokens,
                  const std::stop_token& stop, const PaceLimits& limits) {
  TimeAccount account(limits);
  bool allowed = true;
  for (size_t i = 0; allowed && i < tokens.size(); ++i) {
    if (stop.stop_requested()) Fail(ErrorCode::kUnavailable, "the request was cancelled");
    account.Spend(limits.earned_by_token, stop, [&] { allowed = constraint.Accept(tokens[i]); });
  }
  return allowed;
}

}  // namespace hadal
