#if KERNLET_CATCH_VERSION == 2
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#else
#include <catch2/catch_session.hpp>
#endif

#include <cstdio>
#include <cstdlib>

namespace kernlet::test {
namespace {

constexpr int kSkipped = 77;  // CTest's SKIP_RETURN_CODE.
bool has_skipped = false;

}  // namespace

void note_skip(const char* reason) {
  std::printf("skipped: %s\n", reason);
  has_skipped = true;
}

}  // namespace kernlet::test

int main(int argc, char** argv) {
  // The tests say which device and plugins they want.
  for (const char* name : {"KERNLET_DEVICE", "KERNLET_PLUGIN", "KERNLET_PLUGIN_PATH", "KERNLET_LOG",
                           "KERNLET_MEMORY_LIMIT", "KERNLET_THREADS", "KERNLET_CPU", "FAKE_CUDA"}) {
    unsetenv(name);
  }
  Catch::Session session;
#if KERNLET_CATCH_VERSION == 2
  session.configData().warnings = Catch::WarnAbout::NoTests;
#endif
  if (session.run(argc, argv) != 0) return 1;  // Catch2 2 gives the count of failures, which might be kSkipped.
  return kernlet::test::has_skipped ? kernlet::test::kSkipped : 0;
}
