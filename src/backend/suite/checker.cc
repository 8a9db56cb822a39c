#include "backend/suite/checker.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "base/error.h"

namespace hadal::suite {
namespace {

// Later failures of a check get one line each, and after that they are only counted.
constexpr int kMaxFullReports = 4;
constexpr int kMaxReports = 40;

constexpr std::array kFatalSignals = {SIGABRT, SIGSEGV, SIGTERM};

struct Running {
  std::string description;
  std::array<char, 1024> message = {};
};

Running& CurrentlyRunning() {
  static Running running;
  return running;
}

void PrintRunningStep(int signal) {
  const char* message = CurrentlyRunning().message.data();
  std::ignore = write(STDERR_FILENO, message, std::strlen(message));
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void NoteRunningStep(const std::string& label) {
  Running& running = CurrentlyRunning();
  std::snprintf(running.message.data(), running.message.size(), "\nstopped in or after: %s; %s\n",
                running.description.c_str(), label.c_str());
}

Checker::Checker(const BackendOptions& subject) : subject_(CreateBackend(subject)) {
  for (const int signal : kFatalSignals) std::signal(signal, PrintRunningStep);
}

Checker::~Checker() {
  for (const int signal : kFatalSignals) std::signal(signal, SIG_DFL);
}

void Checker::Reset() {
  num_failures_ = 0;
  largest_share_ = 0;
}

void Checker::Check(const std::string& description, const std::function<void(Rig&)>& run_case) {
  CurrentlyRunning().description = description;
  NoteRunningStep("set-up");
  Trial trial = {.subject_info = subject_->info()};
  for (const char letter : description) trial.seed = MixBits(trial.seed + letter);
  trial.report = [&](const std::string& label, const Verdict& verdict) {
    largest_share_ = std::max(largest_share_, verdict.share_of_tolerance);
    if (verdict.problem.empty() || ++num_failures_ > kMaxReports) return;
    const size_t length =
        num_failures_ <= kMaxFullReports ? std::string::npos : verdict.problem.find('\n');
    fmt::print("WRONG: {}; {}: {}\n", description, label, verdict.problem.substr(0, length));
    std::fflush(stdout);
  };
  const std::unique_ptr<Backend> reference = CreateBackend({.device = Device::kReference});
  Rig reference_rig(*reference, Rig::Role::kReference, trial);
  run_case(reference_rig);
  Rig subject_rig(*subject_, Rig::Role::kSubject, trial);
  try {
    run_case(subject_rig);
  } catch (const Error& error) {
    Fail(error.code(), "{}{}", error.what(), CurrentlyRunning().message.data());
  }
}

std::vector<CacheFormat> Checker::CacheFormats(std::vector<CacheFormat> packed) const {
  packed.insert(packed.begin(), CacheFormat::kBf16);
  const CacheFormat plain = subject_->info().plain_cache_format;
  if (plain != CacheFormat::kBf16) packed.insert(packed.begin(), plain);
  return packed;
}

std::string Describe(const MatrixShape& shape) {
  return fmt::format("{} {}x[{}, {}]", TraitsOf(shape.format).name, shape.groups, shape.rows,
                     shape.cols);
}

std::string Describe(CacheFormat format) {
  constexpr std::array kNames = {"F32",      "BF16",      "LatentFp8", "EntryFp8", "IndexFp8",
                                 "IndexFp4", "WindowFp8", "EntryFp4",  "KeyFp4"};
  return fmt::format("{} cache", kNames[static_cast<int>(format)]);
}

}  // namespace hadal::suite
