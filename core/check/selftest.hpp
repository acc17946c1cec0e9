// The conformance suite: every operation and every kernel of a backend, against the CPU's reference and float64.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/client/context.hpp"

namespace kernlet::check {

struct SelftestResult {
  int64_t passed = 0;
  std::vector<std::string> failures;
  std::vector<std::string> kernels;  // Those that ran, which with no family is all, or `failures` says so.
  std::vector<std::string> addons;   // Those whose cases ran.
  std::vector<std::string> skipped;  // What could not run, and why.
};

enum class Scope : uint8_t {
  kQuick,  // Every kernel, on the small cases and in few blocks, for tools that slow kernels down a thousandfold.
  kUsual,
  kLarge  // Adds tensors of more than 2^31 values, which need 6 GB on the device.
};

// The families, and the add-ons that are installed.
std::vector<std::string> selftest_parts();

// Some passes make contexts that differ from `choice` in their memory limit or multiprocessors. `family` names
// a family or an add-on, or is empty for all that are installed.
SelftestResult run_selftest(const ContextChoice& choice, Scope scope, std::string_view family = "");

// The shortest proof that a backend works: one small product from host memory. Throws if it fails or is wrong.
void run_one_product(kl_context* context);

}  // namespace kernlet::check
