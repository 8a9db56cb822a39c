#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <string>

#include "backend/create.h"
#include "base/machine.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"

namespace hadal {
namespace {

class Machine : public testing::Test {
 protected:
  void SetUp() override {
    Write({{"proc/meminfo", "MemTotal: 9 kB\nHugePages: 0\nMemAvailable: 8 kB"}});
  }

  void Write(const std::map<std::string, std::string>& files) const {
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root() / name).parent_path());
      std::ofstream(root() / name) << text << '\n';
    }
  }

  const std::filesystem::path& root() const { return folder_.path(); }

 private:
  TempFolder folder_;
};

TEST_F(Machine, WithoutLimitsHasAllAvailableMemory) {
  Write({{"proc/self/cgroup", "0::/"},
         {"sys/fs/cgroup/memory.max", "max"},
         {"sys/fs/cgroup/cpu.max", "max 100000"}});
  EXPECT_EQ(AvailableMemoryBytes(root()), 8192);
  EXPECT_EQ(UsableCores(root()), UsableCores(root() / "nothing"));
}

TEST_F(Machine, ObeysAnAncestorsLimitAndCountsCachedFilesAsFree) {
  Write({{"proc/self/cgroup", "0::/pod/server"},
         {"sys/fs/cgroup/pod/server/memory.max", "max"},
         {"sys/fs/cgroup/pod/memory.max", "5000"},
         {"sys/fs/cgroup/pod/memory.current", "4000"},
         {"sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2500\nactive_file 500"},
         {"sys/fs/cgroup/pod/cpu.max", "50000 100000"}});
  EXPECT_EQ(AvailableMemoryBytes(root()), 4000);
  EXPECT_EQ(UsableCores(root()), 1);
}

TEST_F(Machine, ReadsTheFirstVersionOfControlGroups) {
  Write({{"proc/self/cgroup", "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"},
         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "3000"},
         {"sys/fs/cgroup/memory/memory.usage_in_bytes", "1500"},
         {"sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500"},
         {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000"},
         {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(AvailableMemoryBytes(root()), 2000);
  EXPECT_EQ(UsableCores(root()), 1);
}

TEST(HostBackend, RefusesWhatItCannotAllocate) {
  const auto backend = CreateBackend({.device = Device::kCpu});
  EXPECT_TRUE(FailsWith("cannot allocate",
                        [&] { backend->Allocate(size_t{1} << 60, MemoryKind::kDevice); }));
}

TEST(HostBackend, FollowsNoPointerWhileMeasuring) {
  const auto backend = CreateBackend({.device = Device::kCpu});
  const Tensor nowhere = Tensor::Dense(nullptr, DType::kF32, 100, 64);
  const Projection projection = {{{.rows = 64, .cols = 64}}, nowhere};
  const size_t bytes = backend->MeasureScratch([&] {
    backend->Zero(nullptr, 64);
    backend->Linear({.x = nowhere, .projections = {&projection, 1}});
  });
  EXPECT_GE(bytes, sizeof(float) * 100 * 64);
}

TEST(CreateBackend, RefusesTheOtherVendorByName) {
  EXPECT_TRUE(FailsWith("no HIP support", [] { CreateBackend({.device = Device::kHip}); }) ||
              FailsWith("no CUDA support", [] { CreateBackend({.device = Device::kCuda}); }));
}

}  // namespace
}  // namespace hadal
