#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void Suite::run(const std::string& name, const std::function<void()>& body) {
  run_on_each({}, name, [&](const std::string&) { body(); });
}

void Suite::run_on_each(const std::vector<std::string>& kernels, const std::string& name,
                        const std::function<void(const std::string&)>& body) {
  std::vector<std::string> choices = {""};
  choices.insert(choices.end(), kernels.begin(), kernels.end());
  for (const std::string& kernel : choices) {
    try {
      body(kernel);
      ++result_.passed;
    } catch (const Error& error) {
      if (error.status() == KL_UNSUPPORTED && !kernel.empty()) continue;
      result_.failures.push_back(format("{}{}: {}", name, kernel.empty() ? "" : " on " + kernel, error.what()));
    }
    kernels_run_.insert(kernel);
  }
}

SelftestResult Suite::finish(const std::vector<std::string>& kernels) {
  for (const std::string& kernel : kernels) {
    if (kernels_run_.contains(kernel)) {
      result_.kernels.push_back(kernel);
    } else {
      result_.failures.push_back(format("no case ran {}", kernel));
    }
  }
  return result_;
}

SelftestResult run_selftest(const ContextFactory& make_context, Scope scope) {
  const bool quick = scope == Scope::kQuick;
  Suite suite;
  const Session session(make_context(quick ? 1 : 0));
  quantize_cases(suite, session);
  matmul_cases(suite, session, "", quick);
  if (quick) return suite.finish(session.kernels(""));
  call_cases(suite, session);
  if (session.is_gpu()) {
    for (const uint32_t count : {1, 40}) {
      matmul_cases(suite, Session(make_context(count)), format(", as if on {} multiprocessors", count), false);
    }
  }
  if (scope == Scope::kLarge) large_cases(suite, session);
  return suite.finish(session.kernels(""));
}

}  // namespace kernlet::check
