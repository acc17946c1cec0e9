#include "core/cpu/cgroup.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "core/formats/numbers.hpp"

namespace kernlet::cpu {
namespace {

std::string text_of(const std::string& path) {
  constexpr size_t kLongest = 16384;
  std::FILE* file = std::fopen(path.c_str(), "r");
  if (file == nullptr) return {};
  std::string text(kLongest, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file));
  static_cast<void>(std::fclose(file));
  return text;
}

// Version 2 has "QUOTA PERIOD" in one file, and version 1 a file for each. No quota is "max", or -1.
uint32_t cores_of_group(const std::string& folder) {
  std::string both = text_of(folder + "/cpu.max");
  if (both.empty()) both = text_of(folder + "/cpu.cfs_quota_us") + ' ' + text_of(folder + "/cpu.cfs_period_us");
  char* rest = nullptr;
  const i64 quota = std::strtoll(both.c_str(), &rest, 10);
  const i64 period = std::strtoll(rest, nullptr, 10);
  return quota > 0 && period > 0 ? static_cast<uint32_t>(std::min<i64>(divide_up(quota, period), UINT32_MAX))
                                 : UINT32_MAX;
}

}  // namespace

uint32_t cores_in_quota(const std::string& root) {
  uint32_t cores = UINT32_MAX;
  const std::string groups = text_of(root + "proc/self/cgroup");
  for (std::string_view rest = groups; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));  // ID:CONTROLLERS:PATH
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    const size_t first = line.find(':') + 1;
    const size_t second = line.find(':', first);
    if (second == std::string_view::npos) continue;
    const std::string controllers = ',' + std::string(line.substr(first, second - first)) + ',';
    if (second != first && controllers.find(",cpu,") == std::string::npos) continue;
    // A container sees its own group at the top, whatever the path says.
    const std::string top = root + (second == first ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (std::string_view path = line.substr(second + 1); path.starts_with('/'); path = path.substr(0, path.rfind('/')))
      cores = std::min(cores, cores_of_group(top + std::string(path)));
    cores = std::min(cores, cores_of_group(top));
  }
  return cores;
}

}  // namespace kernlet::cpu
