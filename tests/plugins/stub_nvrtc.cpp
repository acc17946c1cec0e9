// Plays NVRTC 12.4 in an instant. Whatever the source, its code is a line of PTX. With STUB_NVRTC_FAILS it has none.
#include <cstdlib>
#include <cstring>

namespace {

constexpr char kCode[] = "//\n.target sm_61\n";
constexpr char kLog[] = "the stub was told to fail";
constexpr int kArchitectures[] = {61, 75, 80, 90};

template <class T, size_t kCount>
int give(const T (&values)[kCount], T* to) {
  std::memcpy(to, values, sizeof(values));
  return 0;
}

template <class T>
int give(T value, T* to) {
  *to = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int nvrtcVersion(int* major, int* minor) { return give(12, major) + give(4, minor); }
int nvrtcGetNumSupportedArchs(int* count) { return give<int>(sizeof(kArchitectures) / sizeof(int), count); }
int nvrtcGetSupportedArchs(int* all) { return give(kArchitectures, all); }
int nvrtcCreateProgram(void** program) { return give<void*>(program, program); }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return std::getenv("STUB_NVRTC_FAILS") != nullptr ? 6 : 0; }
int nvrtcGetProgramLogSize(void* /*program*/, size_t* size) { return give(sizeof(kLog), size); }
int nvrtcGetProgramLog(void* /*program*/, char* text) { return give(kLog, text); }
int nvrtcGetCUBINSize(void* /*program*/, size_t* size) { return give(sizeof(kCode), size); }
int nvrtcGetCUBIN(void* /*program*/, char* code) { return give(kCode, code); }
}
// NOLINTEND(readability-identifier-naming)
