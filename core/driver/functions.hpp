// The CUDA driver's functions, as typed pointers. The core and the checks fill them from a cuda::Library, and a plugin
// from kl_host.driver_symbol, which asks the core's.
#pragma once

#include <cstddef>
#include <string>

#include "core/driver/types.hpp"

// Each entry is X(name, parameters). tests/core/driver/declarations.cpp holds them to cuda.h.
// clang-format off

// These find the driver's version and GPUs. Every driver exports them by these names, even one too old for any plugin.
#define KL_CUDA_PROBE_FUNCTIONS(X) \
  X(cuDriverGetVersion, int* version) \
  X(cuInit, unsigned flags) \
  X(cuGetErrorName, Result result, const char** name) \
  X(cuDeviceGetCount, int* count) \
  X(cuDeviceGet, int* device, int ordinal) \
  X(cuDeviceGetName, char* name, int capacity, int device) \
  X(cuDeviceGetAttribute, int* value, int attribute, int device)

#define KL_CUDA_FUNCTIONS(X) \
  KL_CUDA_PROBE_FUNCTIONS(X) \
  /* Contexts */ \
  X(cuDevicePrimaryCtxRetain, Handle* context, int device) \
  X(cuDevicePrimaryCtxRelease, int device) \
  X(cuCtxGetCurrent, Handle* context) \
  X(cuCtxPushCurrent, Handle context) \
  X(cuCtxPopCurrent, Handle* context) \
  /* Memory */ \
  X(cuMemGetInfo, size_t* free, size_t* total) \
  X(cuMemAlloc, Address* data, size_t bytes) \
  X(cuMemFree, Address data) \
  X(cuMemHostAlloc, void** data, size_t bytes, unsigned flags) \
  X(cuMemFreeHost, void* data) \
  X(cuMemAllocAsync, Address* data, size_t bytes, Handle stream) \
  X(cuMemFreeAsync, Address data, Handle stream) \
  X(cuPointerGetAttributes, unsigned count, int* attributes, void** values, const void* data) \
  X(cuMemcpyAsync, Address to, Address from, size_t bytes, Handle stream) \
  X(cuMemcpy2DAsync, const Copy2d* copy, Handle stream) \
  X(cuMemsetD8Async, Address data, unsigned char value, size_t bytes, Handle stream) \
  /* Streams and events */ \
  X(cuStreamCreate, Handle* stream, unsigned flags) \
  X(cuStreamDestroy, Handle stream) \
  X(cuStreamSynchronize, Handle stream) \
  X(cuStreamWaitEvent, Handle stream, Handle event, unsigned flags) \
  X(cuEventCreate, Handle* event, unsigned flags) \
  X(cuEventDestroy, Handle event) \
  X(cuEventRecord, Handle event, Handle stream) \
  X(cuEventQuery, Handle event) \
  X(cuEventSynchronize, Handle event) \
  X(cuEventElapsedTime, float* milliseconds, Handle start, Handle stop) \
  /* Graphs */ \
  X(cuStreamIsCapturing, Handle stream, int* status) \
  X(cuThreadExchangeStreamCaptureMode, int* mode) \
  X(cuStreamBeginCapture, Handle stream, int mode) \
  X(cuStreamEndCapture, Handle stream, Handle* graph) \
  X(cuGraphDestroy, Handle graph) \
  X(cuGraphInstantiateWithFlags, Handle* executable, Handle graph, uint64_t flags) \
  X(cuGraphExecDestroy, Handle executable) \
  X(cuGraphLaunch, Handle executable, Handle stream) \
  /* Kernels */ \
  X(cuLibraryLoadData, Handle* library, const void* image, int* jit_options, void** jit_values, unsigned jit_count, \
    int* options, void** values, unsigned count) \
  X(cuLibraryUnload, Handle library) \
  X(cuLibraryGetKernel, Handle* kernel, Handle library, const char* name) \
  X(cuKernelGetFunction, Handle* function, Handle kernel) \
  X(cuFuncSetAttribute, Handle function, int attribute, int value) \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks, Handle function, int threads, size_t shared_bytes) \
  X(cuOccupancyMaxPotentialClusterSize, int* blocks, Handle function, const LaunchConfig* config) \
  X(cuLaunchKernelEx, const LaunchConfig* config, Handle function, void** parameters, void** extra) \
  X(cuTensorMapEncodeTiled, void* map, int type, unsigned rank, void* data, const uint64_t* extents, \
    const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave, int swizzle, \
    int l2_promotion, int fill) \
  X(cuTensorMapReplaceAddress, void* map, void* data)
// clang-format on

namespace kernlet::cuda {

// Functions are asked for in the form that they had in this version. Later ones change some signatures.
constexpr int kSymbolVersion = 12000;

struct Symbol {
  const char* name;
  void* address = nullptr;
};

template <class Signature>
struct Function;

// A call gives kNotFound if the driver lacks the function.
template <class... Parameters>
struct Function<Result(Parameters...)> : Symbol {
  [[nodiscard]] bool exists() const { return address != nullptr; }
  Result operator()(Parameters... arguments) const noexcept {
    return exists() ? reinterpret_cast<Result (*)(Parameters...)>(address)(arguments...) : kNotFound;
  }
};

struct Functions {
#define KL_DECLARE(function, ...) Function<Result(__VA_ARGS__)> function{{#function}};
  KL_CUDA_FUNCTIONS(KL_DECLARE)
#undef KL_DECLARE

  // `find(name, kSymbolVersion)` gives a function's address, or null.
  template <class Find>
  static Functions resolve(const Find& find) {
#define KL_PLACE(function, ...) offsetof(Functions, function),
    static constexpr unsigned short kPlaces[] = {KL_CUDA_FUNCTIONS(KL_PLACE)};  // A table is smaller than the calls.
#undef KL_PLACE
    Functions all;
    for (const unsigned short place : kPlaces) {
      Symbol& symbol = *reinterpret_cast<Symbol*>(reinterpret_cast<char*>(&all) + place);
      symbol.address = find(symbol.name, kSymbolVersion);
    }
    return all;
  }

  // Such as "CUDA_ERROR_OUT_OF_MEMORY (2)".
  [[nodiscard]] std::string describe(Result result) const {
    const char* name = nullptr;
    if (cuGetErrorName(result, &name) != kSuccess || name == nullptr) name = "an error";
    return std::string(name) + " (" + std::to_string(result) + ")";
  }
};

}  // namespace kernlet::cuda
