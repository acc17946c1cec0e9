// The NVIDIA driver's shared library.
#pragma once

#include "core/driver/functions.hpp"

namespace kernlet::cuda {

// The library stays loaded, so its functions outlive this object. Opening it does not start the driver.
class Library {
 public:
  // Throws KL_NO_BACKEND if there is none.
  static Library open();

  [[nodiscard]] std::string path() const;

  // A function in the form that it had in `cuda_version`. Null if the driver lacks it.
  [[nodiscard]] void* symbol(const char* name, int cuda_version) const;
  [[nodiscard]] Functions functions() const;

 private:
  void* handle_ = nullptr;
  Function<Result(const char* name, void** address, int cuda_version, uint64_t flags, int* status)> get_proc_address_{
      "cuGetProcAddress_v2"};
};

}  // namespace kernlet::cuda
