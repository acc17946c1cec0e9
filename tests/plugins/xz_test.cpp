#include "plugins/host/xz.hpp"

#include <fstream>
#include <iterator>
#include <string>

#include "tests/support/support.hpp"

namespace kernlet::plugin {
namespace {

// The build compresses the samples as it does a module.
std::vector<uint8_t> xz_sample(const std::string& name) {
  std::ifstream file(KERNLET_XZ_SAMPLES "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST_CASE("a plugin unpacks what the build compressed") {
  const std::string name = GENERATE(as<std::string>{}, "text", "noise");
  REQUIRE(xz_sample(name).size() > 5000);
  CHECK(unpack_xz(xz_sample(name + ".xz")) == xz_sample(name));
}

TEST_CASE("a damaged module is read within its bounds") {
  const std::vector<uint8_t> whole = xz_sample("text.xz");
  for (size_t at = 0; at < whole.size() / 2; at += 1 + at / 2) {
    CHECK(unpack_xz(std::span(whole).first(at)).empty());
    std::vector<uint8_t> damaged = whole;
    damaged[at + 24] ^= 0x55;
    CHECK(unpack_xz(damaged) != xz_sample("text"));
  }
}

}  // namespace
}  // namespace kernlet::plugin
