#include "core/driver/library.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/system.hpp"

namespace kernlet::cuda {
namespace {

#ifdef _WIN32
constexpr const char* kFileName = "nvcuda.dll";
constexpr const char* kFolders[] = {""};
#else
// Never the bare libcuda.so: WSL's linker cache lacks it, and elsewhere it may be the toolkit's stub.
constexpr const char* kFileName = "libcuda.so.1";
constexpr const char* kFolders[] = {"", "/usr/lib/wsl/lib/", "/usr/lib/aarch64-linux-gnu/nvidia/",
                                    "/usr/local/nvidia/lib64/"};
#endif

#define KL_NAME(function, ...) #function,
constexpr std::string_view kProbeFunctions[] = {KL_CUDA_PROBE_FUNCTIONS(KL_NAME)};
#undef KL_NAME

}  // namespace

Library Library::open() {
  Library library;
  std::string first_error;
  for (const char* folder : kFolders) {
    library.handle_ = system::open_library(std::string(folder) + kFileName);
    if (library.handle_ != nullptr) {
      library.get_proc_address_.address = system::symbol_in(library.handle_, library.get_proc_address_.name);
      return library;
    }
    if (first_error.empty()) first_error = system::library_error();
  }
  fail(KL_NO_BACKEND, "no NVIDIA driver was found ({}); to use a GPU, install the NVIDIA driver", first_error);
}

std::string Library::path() const { return system::file_of(handle_); }

void* Library::symbol(const char* name, int cuda_version) const {
  // A driver before CUDA 12 has no cuGetProcAddress_v2, and must still be told apart from a broken one.
  if (std::ranges::count(kProbeFunctions, std::string_view(name)) > 0) return system::symbol_in(handle_, name);
  void* address = nullptr;  // A missing function is success with a null pointer.
  int status = 0;
  return get_proc_address_(name, &address, cuda_version, 0, &status) == kSuccess ? address : nullptr;
}

Functions Library::functions() const {
  return Functions::resolve([this](const char* name, int cuda_version) { return symbol(name, cuda_version); });
}

}  // namespace kernlet::cuda
