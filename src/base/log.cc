#include "base/log.h"

#include <poll.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

namespace hadal {
namespace {

constexpr const char* kLogPattern = "%Y-%m-%d %H:%M:%S.%e %^%l%$ %v";
constexpr size_t kMaxUnwrittenLogBytes = 4 << 20;
constexpr auto kLogPatience = std::chrono::milliseconds(500);

// Hands lines to a thread that writes them. It is never destroyed, because that thread may be
// stuck. spdlog's own asynchronous logger would wait for it at exit.
class BackgroundSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  BackgroundSink() {
    std::thread([this] { Work(); }).detach();
  }

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    if (queued_.size() >= kMaxUnwrittenLogBytes) {
      ++num_dropped_;
      return;
    }
    Append(message);
    changed_.notify_all();
  }

  // After one wait in vain, nobody waits again until the reader has caught up.
  void flush_() override {
    if (is_stuck_) return;
    is_stuck_ = !changed_.wait_for(mutex_, kLogPatience,
                                   [this] { return queued_.empty() && !is_writing_; });
  }

  void Append(const spdlog::details::log_msg& message) {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    queued_.append(line.data(), line.size());
  }

  void Work() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !queued_.empty(); });
      const std::string lines = std::exchange(queued_, {});
      if (num_dropped_ > 0) {
        const std::string note = fmt::format("{} lines were dropped, because the log was not read",
                                             std::exchange(num_dropped_, 0));
        Append({"", spdlog::level::warn, note});
      }
      is_writing_ = true;
      lock.unlock();
      WriteAll(lines);
      lock.lock();
      is_writing_ = is_stuck_ = false;
      changed_.notify_all();
    }
  }

  // What a closed pipe or a full disk refuses is lost.
  static void WriteAll(std::string_view text) {
    while (!text.empty()) {
      const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
      pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
      if (written >= 0) {
        text.remove_prefix(written);
      } else if (errno == EAGAIN) {
        poll(&output, 1, -1);
      } else if (errno != EINTR) {
        return;
      }
    }
  }

  std::condition_variable_any changed_;
  std::string queued_;
  int64_t num_dropped_ = 0;
  bool is_writing_ = false;
  bool is_stuck_ = false;
};

// Loggers live for ever, so that any thread may log while the process exits.
spdlog::logger* NewLogger(spdlog::sink_ptr sink) {
  auto* logger = new spdlog::logger("hadal", std::move(sink));
  logger->set_pattern(kLogPattern);
  logger->flush_on(spdlog::level::err);  // It may be the process's last word.
  return logger;
}

std::atomic<spdlog::logger*> background_logger = nullptr;

spdlog::logger& Logger() {
  static spdlog::logger* const direct =
      NewLogger(std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  spdlog::logger* const background = background_logger;
  return background != nullptr ? *background : *direct;
}

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels[static_cast<int>(level)];
}

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(ToSpdlog(level)); }

void NeverWaitForTheLog() {
  if (background_logger != nullptr) return;
  std::signal(SIGPIPE, SIG_IGN);
  spdlog::logger* const logger = NewLogger(std::make_shared<BackgroundSink>());
  logger->set_level(Logger().level());
  background_logger = logger;
  std::atexit([] { Logger().flush(); });
}

void LogLine(LogLevel level, std::string_view message) {
  if (!Logger().should_log(ToSpdlog(level))) return;
  std::string line;
  for (const char c : message) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      line += fmt::format("\\x{:02x}", byte);
    } else {
      line += c;
    }
  }
  Logger().log(ToSpdlog(level), spdlog::string_view_t(line));
}

}  // namespace hadal
