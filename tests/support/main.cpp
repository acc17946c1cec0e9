#if KERNLET_CATCH_VERSION == 2
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#else
#include <catch2/catch_session.hpp>
#endif

#include <cstdlib>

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
  return session.run(argc, argv);
}
