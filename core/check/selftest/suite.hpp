// What the conformance cases share.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "core/check/compare.hpp"
#include "core/check/encodings.hpp"
#include "core/check/selftest.hpp"
#include "core/check/selftest/guarded.hpp"
#include "core/check/selftest/planned.hpp"

namespace kernlet::check {

constexpr int32_t kFloatTypes[] = {KL_F32, KL_F16, KL_BF16};

// A run of the operations' cases under one set of conditions.
struct Pass {
  std::string label = {};
  bool small_only = false;
  bool all_on_host = false;
  bool forces_kernels = true;
  int runs_of_each_kernel = 0;  // If set, only forced kernels run, each on the first cases that it takes.
};

class Suite {
 public:
  void begin(const Pass& pass) { pass_ = pass; }
  [[nodiscard]] const Pass& pass() const { return pass_; }
  // Where this pass puts a case's operands.
  [[nodiscard]] Place place(Place own) const { return {own.on_host || pass_.all_on_host, own.misaligned, own.exact}; }

  // One case. It fails by throwing.
  void run(const std::string& name, const std::function<void()>& body);

  // One case for the backend's own choice, and one for each of `kernels` that takes the operands. `body` gets the
  // kernel's name, or an empty one.
  void run_on_each(const std::vector<std::string>& kernels, const std::string& name,
                   const std::function<void(const std::string& kernel)>& body);

  // If `needs_all`, it fails each of the kernels that no case has run.
  SelftestResult finish(const std::vector<std::string>& kernels, bool needs_all);

  [[nodiscard]] kl_context* reference() const { return reference_.get(); }

 private:
  kl::Context reference_ = cpu_context();
  Pass pass_;
  SelftestResult result_;
  std::map<std::string, int> kernels_run_;
};

// The kernels of these operations, less those that are named after another format.
std::vector<std::string> kernels_for(const Session& session, const Encoding& encoding,
                                     std::initializer_list<const char*> operations);

// `body` makes a call with the settings that it is given, whose report must then hold this fault.
void expect_report(const Session& session, int32_t cause, int64_t index,
                   const std::function<kl_status(const kl_call&)>& body);

// The "operation" of a kernel that only prepares another's operands. It cannot be asked for, and runs with the other.
constexpr std::string_view kPrepares = "prepare";

// A family's conformance cases, which its folder check/ holds.
struct Family {
  const char* name;
  void (*in_every_pass)(Suite& suite, const Session& session);
  // Optional: the cases that set up their own conditions.
  void (*once)(Suite& suite, const Session& session, const ContextChoice& choice, Scope scope) = nullptr;
  const char* small_limit = "256KiB";  // For the pass with operands on the host.
};

extern const Family kQuantizeCases;
extern const Family kMatmulCases;
extern const Family kCompressCases;
extern const Family kSparseCases;
extern const Family kOptimizeCases;

}  // namespace kernlet::check
