// The conformance suite: every operation and every kernel of a backend, against the CPU's reference and float64.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/base/client.hpp"

namespace kernlet::check {

struct SelftestResult {
  int64_t passed = 0;
  std::vector<std::string> failures;
  std::vector<std::string> kernels;  // Those that ran, which is all of them unless `failures` says otherwise.
};

// Makes a context of the backend under test. 0 multiprocessors means the device's own count.
using ContextFactory = std::function<ContextHandle(uint32_t multiprocessors)>;

enum class Scope : uint8_t {
  kQuick,  // Every kernel, on the small cases and in few blocks, for tools that slow kernels down a thousandfold.
  kUsual,
  kLarge  // Adds tensors of more than 2^31 values, which need 6 GB on the device.
};

SelftestResult run_selftest(const ContextFactory& make_context, Scope scope);

}  // namespace kernlet::check
