// A plugin's state for one context: it loads modules as they are needed, and launches their kernels.
#pragma once

#include <cuda.h>
#include <kernlet/plugin.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "plugins/host/choices.hpp"
#include "plugins/host/code.hpp"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::plugin {

struct Launch {
  bool use_pdl = false;  // It may start before the previous kernel ends, if the recipe can.
  u32 cluster = 1;
};

// Each starts where the one before would have its next row.
struct Matrices {
  const void* data;
  i64 value_bytes;
  i64 count;
  i64 rows;
  i64 columns;
  i64 pitch;
  bool are_packed = false;  // Quantized weights, which stream faster if the engine reads less ahead.
};

class Backend {
 public:
  explicit Backend(const kl_host& host);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend();

  [[nodiscard]] const kl_host& host() const { return host_; }
  [[nodiscard]] const Recipe& recipe() const { return code_->recipe(); }
  // The recipe's kernels that fit this device. A kernel's index is its place here.
  [[nodiscard]] const std::vector<const KernelInfo*>& kernels() const { return kernels_; }
  // The family that owns the kernel knows its type.
  template <class Kernel = KernelInfo>
  [[nodiscard]] const Kernel& kernel(uint32_t index) const {
    return static_cast<const Kernel&>(*kernels_[index]);
  }

  [[nodiscard]] Choices& choices() const { return choices_; }

  CUfunction load(uint32_t kernel);
  // The kernels of one operation, or of all if it is null.
  void warm(const char* operation);

  // The first kernel of this function, which serves no operation alone.
  [[nodiscard]] uint32_t helper(std::string_view function) const;

  void launch(uint32_t kernel, int64_t blocks, const void* arguments, void* stream, const Launch& how = {});

  // For Hopper's copy engine, which is to move them in boxes. It can swizzle those whose rows have 64 or 128 bytes.
  [[nodiscard]] kernels::TensorMap map_matrices(const Matrices& matrices, int box_rows,
                                                int box_bytes = kernels::kKTileBytes, bool swizzles = true) const;
  static constexpr i64 kLargestMapPitch = (i64{1} << 40) - 16;

 private:
  template <class Function>
  Function* find(const char* name) const;
  void check(CUresult result, const char* action, const char* subject) const;
  CUlibrary load_module(const KernelInfo& row);

  const kl_host& host_;
  decltype(cuGetErrorName)* error_name_;
  decltype(cuLibraryLoadData)* load_library_;
  decltype(cuLibraryUnload)* unload_library_;
  decltype(cuLibraryGetKernel)* get_kernel_;
  decltype(cuKernelGetFunction)* get_function_;
  decltype(cuFuncSetAttribute)* set_attribute_;
  decltype(cuLaunchKernelEx)* launch_;
  decltype(cuTensorMapEncodeTiled)* encode_map_;

  std::unique_ptr<Code> code_;
  std::vector<const KernelInfo*> kernels_;
  mutable Choices choices_;
  std::vector<std::atomic<CUfunction>> functions_;
  std::mutex loading_;
  std::map<const void*, CUlibrary> libraries_;  // By their images.
};

}  // namespace kernlet::plugin
