// Plays NVRTC in an instant. Whatever the source, its code is a line of PTX. With STUB_NVRTC_FAILS it has none.
#include <cstdlib>
#include <cstring>

namespace {

// A test makes another version by changing these digits in a copy of the file.
const volatile char kVersion[] = "12.04 is the stub's version";
constexpr char kCode[] = "//\n.target sm_61\n";
constexpr char kLog[] = "the stub was told to fail";
constexpr int kArchitectures[] = {61, 75, 80, 90};

int two_digits(int at) { return 10 * (kVersion[at] - '0') + (kVersion[at + 1] - '0'); }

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
int nvrtcVersion(int* major, int* minor) { return give(two_digits(0), major) + give(two_digits(3), minor); }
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
