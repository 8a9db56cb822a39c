#include "engine/ranks/processes.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <exception>
#include <filesystem>
#include <string>
#include <thread>

namespace hadal {
namespace {

constexpr int kFirstDescriptor = 3;
constexpr int kEndDescriptor = kFirstDescriptor + kNumChannels;
constexpr std::chrono::seconds kTimeToEnd{10};
constexpr std::chrono::seconds kTimeToFail{2};
constexpr const char* kThisProgram = "/proc/self/exe";

}  // namespace

RankProcesses::~RankProcesses() {
  // After a failure, one of them may be the rank that hangs.
  const bool has_failed = std::uncaught_exceptions() > 0;
  const Deadline deadline =
      std::chrono::steady_clock::now() + (has_failed ? kTimeToFail : kTimeToEnd);
  for (const pid_t child : children_) {
    while (waitpid(child, nullptr, WNOHANG) == 0) {
      if (std::chrono::steady_clock::now() >= deadline) {
        kill(child, SIGKILL);
        break;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
}

void RankProcesses::Start(const EngineOptions& options, std::string_view device, int local_rank,
                          const RankLink& link) {
  std::vector<std::string> arguments = options.parallel.command_line;
  HADAL_CHECK(!arguments.empty());
  const std::filesystem::path& named = options.parallel.program;
  const char* program = named.empty() ? kThisProgram : named.c_str();
  arguments.insert(arguments.begin(),
                   named.empty() ? std::filesystem::read_symlink(kThisProgram) : named);
  arguments.insert(arguments.end(),
                   {"--device", std::string(device), "--local-rank", std::to_string(local_rank),
                    "--local-model-path=" + options.model_path.string()});
  std::vector<char*> pointers(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) pointers[i] = arguments[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  RankLink copies;  // Out of the way of the descriptors that they will become.
  for (int channel = 0; channel < kNumChannels; ++channel) {
    copies[channel] = Socket(fcntl(link[channel].descriptor(), F_DUPFD_CLOEXEC, kEndDescriptor));
    posix_spawn_file_actions_adddup2(&actions, copies[channel].descriptor(),
                                     kFirstDescriptor + channel);
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, kEndDescriptor);
  pid_t child = 0;
  const int status = posix_spawn(&child, program, &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (status != 0) {
    Fail(ErrorCode::kUnavailable, "cannot start a process for another rank: {}",
         std::strerror(status));
  }
  children_.push_back(child);
}

RankLink AdoptParentsLink() {
  RankLink link;
  for (int channel = 0; channel < kNumChannels; ++channel) {
    struct stat status = {};
    if (fstat(kFirstDescriptor + channel, &status) != 0 || !S_ISSOCK(status.st_mode)) {
      Fail(ErrorCode::kInvalidArgument,
           "--local-rank is only for the processes that Hadal starts; leave it out");
    }
    link[channel] = Socket(kFirstDescriptor + channel);
  }
  prctl(PR_SET_NAME, "hadal-rank");
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Terminals and service managers signal all processes, and open requests still need this one.
  std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTERM, SIG_IGN);
  return link;
}

}  // namespace hadal
