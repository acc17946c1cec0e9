#include "loader/machine.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

struct Release {
  int number;
  int cuda_version;
};

constexpr Release kReleases[] = {{450, 11000}, {470, 11040}, {510, 11060}, {515, 11070}, {520, 11080},
                                 {525, 12000}, {530, 12010}, {535, 12020}, {545, 12030}, {550, 12040},
                                 {555, 12050}, {560, 12060}, {570, 12080}, {575, 12090}, {580, 13000}};

int parse_driver(std::string_view text) {
  std::vector<int> numbers;
  for (const std::string& field : split(trimmed(text), '.')) numbers.push_back(parse_number<int>(field).value_or(-1));
  const int first = numbers.empty() || std::ranges::min(numbers) < 0 ? 0 : numbers[0];
  const int second = numbers.size() > 1 ? numbers[1] : 0;
  if (first >= 9 && first < 100 && second < 100) return first * 1000 + second * 10;
  int version = 0;
  for (const Release& release : kReleases) {
    if (first >= release.number) version = release.cuda_version;
  }
  if (version == 0) {
    fail(KL_INVALID, "the driver is \"{}\"; expected a CUDA version such as 12.4, or a release from 450 on", text);
  }
  return version;
}

// "8.6", "sm_86" or "sm86".
Gpu parse_gpu(std::string_view text, int id) {
  std::string digits = lower_case(trimmed(text));
  if (digits.starts_with("sm")) {
    digits.erase(0, digits.starts_with("sm_") ? 3 : 2);
  } else if (digits.size() > 2 && digits[digits.size() - 2] == '.') {
    digits.erase(digits.size() - 2, 1);
  } else {
    digits.clear();
  }
  const int number = parse_number<uint8_t>(digits).value_or(0);
  if (number < 10) fail(KL_INVALID, "a GPU is \"{}\"; expected a compute capability such as 8.6 or sm_86", text);
  Gpu gpu;
  gpu.id = id;
  gpu.name = formatted("sm_{}", number);
  gpu.major = number / 10;
  gpu.minor = number % 10;
  gpu.integrated = number == 62 || number == 72 || number == 87 || number == 110 || number == 121;
  return gpu;
}

}  // namespace

Machine this_machine() {
  const Driver& driver = Driver::get();
  return {driver.path(), driver.version(), driver.problem(), driver.gpus()};
}

Machine imagined_machine(std::string_view gpus, std::string_view driver) {
  Machine machine;
  machine.driver_version = parse_driver(driver);
  for (const std::string& gpu : split(gpus, ',')) {
    machine.gpus.push_back(parse_gpu(gpu, static_cast<int>(machine.gpus.size())));
  }
  if (machine.gpus.empty()) {
    fail(KL_INVALID, "the list of GPUs is empty; expected compute capabilities such as 7.5,8.6");
  }
  return machine;
}

int driver_release(int cuda_version) {
  for (const Release& release : kReleases) {
    if (release.cuda_version >= cuda_version) return release.number;
  }
  return std::end(kReleases)[-1].number;
}

}  // namespace kernlet
