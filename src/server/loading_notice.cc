#include "server/loading_notice.h"

#include <nlohmann/json.hpp>
#include <variant>

namespace hadal {

double LoadingNotice::Progress::Share() const {
  return total_bytes > 0 ? static_cast<double>(loaded_bytes) / total_bytes : 0;
}

std::string LoadingNotice::Progress::Describe() const {
  if (!is_fetched) return "the model is being fetched" + fetch_news;
  return fmt::format("the model is loading: {:.0f}% of its weights have been read", 100 * Share());
}

LoadingNotice::LoadingNotice(HttpServer& http, const AccessOptions& access)
    : FrontDoor(access, ""), http_(http), thread_([this] { http_.Run(*this); }) {}

LoadingNotice::~LoadingNotice() {
  http_.Suspend();
  thread_.join();
}

void LoadingNotice::SetFetched(std::string_view verb, int64_t done_bytes, int64_t total_bytes) {
  const std::lock_guard lock(mutex_);
  progress_.fetch_news =
      fmt::format(": {:.1f} of {:.1f} GB {}", done_bytes / 1e9, total_bytes / 1e9, verb);
}

void LoadingNotice::BeginLoading() { SetProgress(0, 0); }

void LoadingNotice::SetProgress(int64_t loaded_bytes, int64_t total_bytes) {
  const std::lock_guard lock(mutex_);
  progress_ = {.is_fetched = true, .loaded_bytes = loaded_bytes, .total_bytes = total_bytes};
}

LoadingNotice::Progress LoadingNotice::ReadProgress() const {
  const std::lock_guard lock(mutex_);
  return progress_;
}

std::optional<ApiError> LoadingNotice::FindObstacle(const Route& route) const {
  if (route.IsOpenToAll()) return std::nullopt;
  return ApiError{.status = 503, .message = ReadProgress().Describe(), .code = "loading"};
}

// Only pages and probes come this far.
void LoadingNotice::Serve(Visit visit) {
  if (const auto* page = std::get_if<Route::Page>(&visit.route.action))
    return visit.Send((*page)());
  const Progress progress = ReadProgress();
  const Json body = {{"status", "loading"},
                     {"message", progress.Describe()},
                     {"progress", progress.Share()},
                     {"loaded_bytes", progress.loaded_bytes},
                     {"total_bytes", progress.total_bytes}};
  visit.Send({.status = 503, .headers = "Retry-After: 5\r\n", .body = Dump(body)});
}

}  // namespace hadal
