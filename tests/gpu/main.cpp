#include "core/base/text.hpp"
#include "tests/gpu/stress.hpp"

int main(int argc, char** argv) try {
  using namespace kernlet::check;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 2 && words[0] == "limit" && kernlet::parse_number<uint8_t>(words[1]) > 0) {
    limit_trial(std::stoi(words[1]));
  } else if (words.size() == 2 && words[0] == "stream" && kernlet::parse_number<uint8_t>(words[1]) > 0) {
    stream_trial(std::stoi(words[1]));
  } else if (words.size() == 2 && words[0] == "sparse" && kernlet::parse_number<uint8_t>(words[1]) > 0) {
    sparse_trial(std::stoi(words[1]));
  } else if (words.size() == 2 && words[0] == "swap") {
    swap_trial(words[1]);
  } else if ((words.size() == 1 || words.size() == 2) && words[0] == "kernels") {
    kernels_trial(words.size() == 2 ? words[1] : "");
  } else if (words.size() == 1 && words[0] == "fault") {
    fault_trial();
  } else if (words.size() == 1 && words[0] == "launch") {
    launch_trial();
  } else {
    std::fputs(
        "usage: kernlet_stress ((limit | stream | sparse) GIGABYTES | swap PLUGIN | kernels [PATTERN] | fault | "
        "launch)\n",
        stderr);
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "FAILED: %s\n", error.what());
  return 1;
}
