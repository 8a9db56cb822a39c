// Answers 503, with progress, for as long as it lives. It serves on a thread of its own while its
// owner fetches and loads the model.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "server/front_door.h"

namespace hadal {

class LoadingNotice : private FrontDoor {
 public:
  // Borrows `http`, whose connections stay open for whoever runs it next.
  LoadingNotice(HttpServer& http, const AccessOptions& access);
  ~LoadingNotice() override;

  // Any thread may call these. Until BeginLoading, the model is being fetched.
  void SetFetched(std::string_view verb, int64_t done_bytes, int64_t total_bytes);
  void BeginLoading();
  void SetProgress(int64_t loaded_bytes, int64_t total_bytes);

 private:
  struct Progress {
    bool is_fetched = false;
    int64_t loaded_bytes = 0;
    int64_t total_bytes = 0;
    std::string fetch_news;

    double Share() const;
    std::string Describe() const;
  };

  std::optional<ApiError> FindObstacle(const Route& route) const override;
  void Serve(Visit visit) override;
  Progress ReadProgress() const;

  HttpServer& http_;
  mutable std::mutex mutex_;
  Progress progress_;
  std::thread thread_;
};

}  // namespace hadal
