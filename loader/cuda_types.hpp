// The few types and numbers of the CUDA driver's ABI that the core needs, so that it builds with no toolkit.
#pragma once

#include <cstddef>

namespace kernlet::cuda {

using Result = int;
using Handle = void*;   // A context, stream or event.
using Address = void*;  // CUdeviceptr, which is passed as a pointer is on every supported platform.

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;
constexpr Result kNotInitialized = 3;
constexpr Result kStubLibrary = 34;
constexpr Result kNoDevice = 100;
constexpr Result kNotFound = 500;
constexpr Result kNotReady = 600;
constexpr Result kDriverMismatch = 803;
constexpr Result kCompatibilityNotSupported = 804;

// After one of these, CUDA is of no more use to the process on that GPU.
constexpr bool is_sticky(Result result) {
  return result == 226 || result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719) ||
         result == 721 || result == 810 || result == 911;
}

// Functions are asked for in the form that they had in this version. Later ones change some signatures.
constexpr int kSymbolVersion = 12000;

namespace device_attribute {
constexpr int kMultiprocessors = 16;
constexpr int kIntegrated = 18;
constexpr int kMajor = 75;
constexpr int kMinor = 76;
constexpr int kSharedBytesOptIn = 97;
constexpr int kHasPools = 115;
}  // namespace device_attribute

namespace pointer_attribute {
constexpr int kMemoryType = 2;
constexpr int kIsManaged = 8;
constexpr int kDevice = 9;
constexpr int kRangeStart = 11;
constexpr int kRangeBytes = 12;
}  // namespace pointer_attribute

constexpr unsigned kUnknownMemory = 0;
constexpr unsigned kHostMemory = 1;
constexpr unsigned kDeviceMemory = 2;
constexpr unsigned kUnifiedMemory = 4;

constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kPortablePinning = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr int kRelaxedCapture = 2;

// CUDA_MEMCPY2D
struct CopyEnd {
  size_t column = 0;
  size_t row = 0;
  unsigned memory_type = kUnifiedMemory;
  void* host = nullptr;
  Address device = nullptr;
  Handle array = nullptr;
  size_t pitch = 0;
};
struct Copy2d {
  CopyEnd from;
  CopyEnd to;
  size_t row_bytes = 0;
  size_t rows = 0;
};
static_assert(sizeof(Copy2d) == 128);

}  // namespace kernlet::cuda
