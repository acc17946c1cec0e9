#include "core/cpu/cgroup.hpp"

#include <filesystem>
#include <fstream>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

uint32_t cores_with(std::initializer_list<std::pair<const char*, const char*>> files) {
  const Folder root;
  for (const auto& [name, text] : files) {
    const std::filesystem::path path = root / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  return cpu::cores_in_quota(root / "");
}

}  // namespace

TEST_CASE("the tightest quota of a group and its parents counts, in whole cores") {
  CHECK(cores_with({{"proc/self/cgroup", "0::/pods/a:b/job\n"},
                    {"sys/fs/cgroup/pods/cpu.max", "800000 100000\n"},
                    {"sys/fs/cgroup/pods/a:b/cpu.max", "250000 100000\n"},
                    {"sys/fs/cgroup/pods/a:b/job/cpu.max", "max 100000\n"},
                    {"sys/fs/cgroup/other/cpu.max", "100000 100000\n"}}) == 3);
  CHECK(cores_with({{"proc/self/cgroup", "0::/"}, {"sys/fs/cgroup/cpu.max", "5000 100000"}}) == 1);
}

TEST_CASE("a container of version 1 sees its quota at the top") {
  CHECK(cores_with({{"proc/self/cgroup", "5:cpuset:/small\n4:cpu,cpuacct:/docker/1f\n0::/\n"},
                    {"sys/fs/cgroup/cpu/small/cpu.cfs_quota_us", "100000\n"},
                    {"sys/fs/cgroup/cpu/small/cpu.cfs_period_us", "100000\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}) == 4);
}

TEST_CASE("what is missing or makes no sense is no quota") {
  CHECK(cores_with({}) == UINT32_MAX);
  CHECK(cores_with({{"proc/self/cgroup", "\n\nnonsense\n1:cpu:/\n0::/\n"},
                    {"sys/fs/cgroup/cpu.max", "100000 0"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                    {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}) == UINT32_MAX);
}

}  // namespace kernlet::test
