// What the conformance cases share.
#pragma once

#include <set>

#include "core/check/compare.hpp"
#include "core/check/random.hpp"
#include "core/check/selftest.hpp"
#include "core/check/selftest/guarded.hpp"

namespace kernlet::check {

constexpr int32_t kFloatTypes[] = {KL_F32, KL_F16, KL_BF16};

class Suite {
 public:
  // One case. It fails by throwing.
  void run(const std::string& name, const std::function<void()>& body);

  // One case for the backend's own choice, and one for each of `kernels` that takes the operands. `body` gets the
  // kernel's name, or an empty one.
  void run_on_each(const std::vector<std::string>& kernels, const std::string& name,
                   const std::function<void(const std::string& kernel)>& body);

  // Fails each of the kernels that no case has run.
  SelftestResult finish(const std::vector<std::string>& kernels);

  [[nodiscard]] kl_context* reference() const { return reference_.get(); }

 private:
  ContextHandle reference_ = create_context("cpu");
  SelftestResult result_;
  std::set<std::string> kernels_run_;
};

void quantize_cases(Suite& suite, const Session& session);
void matmul_cases(Suite& suite, const Session& session, const std::string& label, bool small_only);
void call_cases(Suite& suite, const Session& session);
void large_cases(Suite& suite, const Session& session);

}  // namespace kernlet::check
