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

SelftestResult run_selftest(const ContextChoice& choice, Scope scope, std::string_view family) {
  Suite suite;
  const auto covers = [&](std::string_view name) { return family.empty() || family == name; };
  const auto session_with = [&](uint32_t multiprocessors, const std::string& memory_limit) {
    ContextChoice changed = choice;
    changed.multiprocessors = multiprocessors;
    changed.memory_limit = memory_limit;
    return Session(create_context(changed));
  };
  // A new operation's cases belong here, so that every pass covers them.
  const auto every_operation = [&](const Session& session, const Pass& pass) {
    suite.begin(pass);
    if (covers("quantize")) {
      quantize_cases(suite, session);
      fault_cases(suite, session);
      gather_cases(suite, session);
    }
    if (covers("matmul")) {
      matmul_cases(suite, session);
      eight_bit_cases(suite, session);
      expert_cases(suite, session);
    }
    if (covers("compress")) {
      // A chunk of f64 alone has 64 KiB.
      const std::optional roomier = pass.all_on_host ? std::optional(session_with(0, "512KiB")) : std::nullopt;
      compress_cases(suite, roomier ? *roomier : session);
      damage_cases(suite, roomier ? *roomier : session);
    }
    if (covers("sparse")) {
      sparse_product_cases(suite, session);
      sparse_attention_cases(suite, session);
    }
    if (covers("optimize")) optimize_cases(suite, session);
    suite.begin({});
  };

  const bool quick = scope == Scope::kQuick;
  const Session session = session_with(quick ? 1 : 0, choice.memory_limit);
  if (family.empty()) kl::check(kl_context_warm(session.context()));  // The jit plugin then compiles on every core.
  // Those that prepare another cannot be asked for. For products, experts, unaligned rows and a column order run them.
  std::vector<std::string> kernels = session.kernels("");
  for (const char* operation : {"prepare_matmul", "prepare_compress", "prepare_decompress", "prepare_sparse"}) {
    for (const std::string& helper : session.kernels(operation)) std::erase(kernels, helper);
  }
  every_operation(session, {.small_only = quick});
  if (covers("matmul")) rounding_cases(suite, session);
  if (quick) return suite.finish(kernels, family.empty());
  if (covers("matmul")) call_cases(suite, session);
  every_operation(session_with(0, "256KiB"), {.label = ", from the host under a small limit", .all_on_host = true});
  if (covers("matmul")) limit_cases(suite, choice);
  if (session.is_gpu()) {
    for (const uint32_t count : {1, 40}) {
      every_operation(session_with(count, choice.memory_limit),
                      {.label = formatted(", as if on {} multiprocessors", count)});
    }
  }
  if (scope == Scope::kLarge && covers("matmul")) large_cases(suite, session);
  return suite.finish(kernels, family.empty());
}

void run_one_product(kl_context* context) {
  Random random(1);
  const kl::Context reference = cpu_context();
  const HostQuantized weights = quantize_on_host(reference.get(), random.normals(KL_F32, {48, 256}).tensor(), {});
  const HostArray input = random.normals(KL_F16, {2, 256});
  ExactProduct(input, dequantize_on_host(reference.get(), weights.view(), KL_F32), nullptr)
      .expect_close(multiply_on_host(context, input, weights.view(), KL_F16));
}

}  // namespace kernlet::check
