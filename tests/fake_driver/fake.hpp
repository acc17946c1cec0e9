// A stand-in for libcuda.so.1. It plays any GPUs, version and failure, and enforces their rules for contexts, memory
// and launches. It runs no kernel.
//
// FAKE_CUDA describes the machine, as in "driver=12040;gpus=7.5,8.7i,9.0p;init=34;load=200":
//   driver   its CUDA version; by default 13000
//   gpus     compute capabilities; "i" marks an integrated one, and "p" one without memory pools
//   init     what cuInit returns; with 34, the toolkit's stub, every call does
//   load     what loading code returns
//   memory   the bytes past which allocations fail
//   watch=1  end the process if it makes a context
// Without it the GPUs are those below.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fake {

constexpr int kT4 = 0;
constexpr int kA100 = 1;
constexpr int kA10 = 2;
constexpr int kL4 = 3;
constexpr int kH100 = 4;
constexpr int kH100WithoutPools = 5;
constexpr int kSpare = 6;  // For tests that ruin a GPU for the rest of the process.
constexpr int kSecondSpare = 7;
constexpr const char* kDefaultGpus = "7.5,8.0,8.6,8.9,9.0,9.0p,9.0,9.0";

struct Launch {
  int device = 0;
  std::string kernel;
  unsigned blocks = 0;
  unsigned shared_bytes = 0;
  bool dependent = false;
  unsigned cluster = 1;  // The blocks in a cluster.
};

struct Controls {
  int64_t memory_bytes = INT64_MAX;        // Allocations fail past this, on all GPUs together.
  int64_t free_bytes = int64_t{16} << 30;  // What it claims is free, whatever the truth.
  bool refuses_pinning = false;
  void* capturing = nullptr;  // A stream that is being captured.
  // The call of this number, counted from 1, fails with `failure`. A call that releases something still does.
  int64_t failing_call = 0;
  int failure = 999;
};

struct Observed {
  std::vector<Launch> launches;
  int64_t graph_launches = 0;  // Their kernels are among the launches too.
  int64_t calls = 0;
  int64_t memory_bytes = 0;
  int64_t peak_memory_bytes = 0;
  int64_t live_objects = 0;  // Allocations, streams, events, libraries, graphs and retained contexts.
  int highest_symbol_version = 0;
};

// Also clears the calls, the launches and the peak.
void set(const Controls& controls);
Observed observe();

// This thread's, or null.
void* current_context();

}  // namespace fake
