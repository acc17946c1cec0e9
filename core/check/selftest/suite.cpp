#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void Suite::run(const std::string& name, const std::function<void()>& body) {
  run_on_each({}, name, [&](const std::string&) { body(); });
}

void Suite::run_on_each(const std::vector<std::string>& kernels, const std::string& name,
                        const std::function<void(const std::string&)>& body) {
  std::vector<std::string> choices = {""};
  if (pass_.forces_kernels) choices.insert(choices.end(), kernels.begin(), kernels.end());
  for (const std::string& kernel : choices) {
    const auto earlier = kernels_run_.find(kernel);
    const bool has_had_enough = earlier != kernels_run_.end() && earlier->second >= pass_.runs_of_each_kernel;
    if (pass_.runs_of_each_kernel > 0 && (kernel.empty() || has_had_enough)) continue;
    try {
      body(kernel);
      ++result_.passed;
    } catch (const Error& error) {
      // A kernel that is not the backend's own choice may also need more scratch than the pass's limit.
      const bool is_refused = error.status() == KL_UNSUPPORTED || (error.status() == KL_NO_MEMORY && pass_.all_on_host);
      if (is_refused && !kernel.empty()) continue;
      result_.failures.push_back(
          formatted("{}{}{}: {}", name, pass_.label, kernel.empty() ? "" : " on " + kernel, error.what()));
    }
    ++kernels_run_[kernel];
  }
}

SelftestResult Suite::finish(const std::vector<std::string>& kernels, bool needs_all) {
  for (const std::string& kernel : kernels) {
    if (kernels_run_.contains(kernel)) {
      result_.kernels.push_back(kernel);
    } else if (needs_all) {
      result_.failures.push_back(formatted("no case ran {}", kernel));
    }
  }
  return result_;
}

std::vector<std::string> kernels_for(const Session& session, const Encoding& encoding,
                                     std::initializer_list<const char*> operations) {
  std::vector<std::string> kernels;
  for (const char* operation : operations) {
    for (const std::string& kernel : session.kernels(operation)) {
      const auto is_named = [&](const std::string& format) {
        return kernel.find("_" + format + "_") != std::string::npos;
      };
      if (is_named(encoding.format) || std::ranges::none_of(every_format(), is_named, &FormatInfo::name)) {
        kernels.push_back(kernel);
      }
    }
  }
  return kernels;
}

void expect_report(const Session& session, int32_t cause, int64_t index,
                   const std::function<kl_status(const kl_call&)>& body) {
  const GuardedArray report(session, {}, HostArray(KL_U64, {sizeof(kl_report) / 8}));
  kl_call call = session.call();
  call.report = static_cast<kl_report*>(report.tensor()->data);
  kl::check(body(call));
  kl_report seen{};
  std::memcpy(&seen, report.read().bytes.data(), sizeof(seen));
  expect(seen.status == KL_BAD_DATA && seen.cause == cause && seen.position == static_cast<uint64_t>(index) + 1,
         "the report has status {}, cause {} and position {}; expected cause {} and position {}", seen.status,
         seen.cause, seen.position, cause, index + 1);
}

}  // namespace kernlet::check
