#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/portable.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

// Nothing if the file is missing or says that there is no limit, with "max" or -1.
std::optional<int64_t> ReadNumber(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = -1;
  for (int i = 0; i <= index; ++i) file >> value;
  return file && value >= 0 ? std::optional(value) : std::nullopt;
}

// From a file whose lines start with a name and a number.
std::optional<int64_t> ReadField(const fs::path& path, std::string_view wanted) {
  std::ifstream file(path);
  std::string name;
  for (int64_t value = 0; file >> name >> value;) {
    if (name == wanted) return value;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

// The process's control groups, in both versions, and their ancestors: any may hold a limit.
std::vector<fs::path> ControlGroups(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(file, id, ':') &&
                                           std::getline(file, controllers, ':') &&
                                           std::getline(file, group);) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(group).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

// A group's usage includes cached files, which the kernel drops on demand.
std::optional<int64_t> RoomInGroup(const fs::path& group) {
  const bool version2 = fs::exists(group / "memory.max");
  const auto limit = ReadNumber(group / (version2 ? "memory.max" : "memory.limit_in_bytes"));
  if (!limit) return std::nullopt;
  int64_t used =
      ReadNumber(group / (version2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const std::string cached : {"active_file", "inactive_file"}) {
    used -= ReadField(group / "memory.stat", version2 ? cached : "total_" + cached).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

std::optional<int64_t> CoresInGroup(const fs::path& group) {
  const bool version2 = fs::exists(group / "cpu.max");
  const auto quota = ReadNumber(group / (version2 ? "cpu.max" : "cpu.cfs_quota_us"));
  const auto period =
      version2 ? ReadNumber(group / "cpu.max", 1) : ReadNumber(group / "cpu.cfs_period_us");
  if (!quota || period.value_or(0) == 0) return std::nullopt;
  return CeilDiv(*quota, *period);
}

}  // namespace

size_t AvailableMemoryBytes(const fs::path& root) {
  const auto kilobytes = ReadField(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kilobytes ? *kilobytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : ControlGroups(root)) {
    bytes = std::min(bytes, RoomInGroup(group).value_or(bytes));
  }
  return bytes;
}

int UsableCores(const fs::path& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : static_cast<int>(std::thread::hardware_concurrency());
  for (const fs::path& group : ControlGroups(root)) {
    cores = std::min(cores, CoresInGroup(group).value_or(cores));
  }
  return std::max<int>(cores, 1);
}

fs::path CacheFolder() {
  for (const auto& [variable, below] :
       {std::pair("HADAL_CACHE", ""), {"XDG_CACHE_HOME", "hadal"}, {"HOME", ".cache/hadal"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return fs::path(folder) / below;
  }
  return ".cache/hadal";
}

}  // namespace hadal
