// Usage: compile_with_nvrtc ROOT ARCHITECTURE MODULE.cu...
// NVRTC has no standard headers, so this fails if a kernel source includes one.
#include <nvrtc.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <string>

namespace {

bool compiles(const std::string& root, const std::string& architecture, const char* path) {
  std::stringstream source;
  source << std::ifstream(path).rdbuf();
  nvrtcProgram program = nullptr;
  if (nvrtcCreateProgram(&program, source.str().c_str(), path, 0, nullptr, nullptr) != NVRTC_SUCCESS) return false;
  const std::string include = "-I" + root;
  const std::string target = "-arch=compute_" + architecture;
  const char* options[] = {"-std=c++20", "-default-device", include.c_str(), target.c_str()};
  const bool compiled = nvrtcCompileProgram(program, std::size(options), options) == NVRTC_SUCCESS;

  size_t size = 0;
  (compiled ? nvrtcGetPTXSize : nvrtcGetProgramLogSize)(program, &size);
  std::string text(size, '\0');
  (compiled ? nvrtcGetPTX : nvrtcGetProgramLog)(program, text.data());
  nvrtcDestroyProgram(&program);
  if (compiled && text.find(".entry") != std::string::npos) return true;
  std::cerr << path << " gave no kernel:\n" << text << '\n';
  return false;
}

}  // namespace

int main(int argc, char** argv) {
  bool all = argc > 3;
  for (int i = 3; i < argc; ++i) all = compiles(argv[1], argv[2], argv[i]) && all;
  return all ? 0 : 1;
}
