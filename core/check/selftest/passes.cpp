// Runs the families' and the add-ons' cases under each set of conditions.
#include <nlohmann/json.hpp>

#include "core/check/selftest/addon_cases.hpp"

namespace kernlet::check {
namespace {

constexpr const Family* kFamilies[] = {&kQuantizeCases, &kMatmulCases, &kCompressCases, &kSparseCases, &kOptimizeCases};

class Selftest {
 public:
  Selftest(ContextChoice choice, Scope scope, std::string_view only)
      : choice_(std::move(choice)), scope_(scope), session_(session_with(is_quick() ? 1 : 0, choice_.memory_limit)) {
    for (const Family* family : kFamilies) {
      if (only.empty() || only == family->name) families_.push_back(family);
    }
    const auto system = nlohmann::json::parse(describe(session_.context(), "system"));
    for (const auto& addon : system["addons"]) {
      const std::string name = addon["name"];
      if (only.empty() || only == name) add_addon(name, only.empty() && lacks_plugin(addon));
    }
    if (families_.empty() && addons_.empty() && unusable_.empty())
      fail(KL_INVALID, "\"{}\" is no family and no installed add-on", only);
    // The jit plugin then compiles on every core.
    if (only.empty()) kl::check(kl_context_warm(session_.context()));
  }

  SelftestResult run() {
    run_pass(session_, {.small_only = is_quick()});
    run_pass(session_with(is_quick() ? 1 : 0, choice_.memory_limit, true),
             {.label = ", from a plan", .small_only = true, .forces_kernels = false});
    for (const Family* family : families_) {
      if (family->once != nullptr) family->once(suite_, session_, choice_, scope_);
    }
    if (!is_quick()) {
      run_pass_from_host();
      for (const uint32_t count : {1, 40}) {
        if (!session_.is_gpu()) break;
        run_pass(session_with(count, choice_.memory_limit),
                 {.label = formatted(", as if on {} multiprocessors", count)});
      }
    }
    return finish();
  }

 private:
  [[nodiscard]] bool is_quick() const { return scope_ == Scope::kQuick; }

  [[nodiscard]] Session session_with(uint32_t multiprocessors, const std::string& limit,
                                     bool uses_plans = false) const {
    ContextChoice changed = choice_;
    changed.multiprocessors = multiprocessors;
    changed.memory_limit = limit;
    return Session(create_context(changed), uses_plans);
  }

  [[nodiscard]] bool lacks_plugin(const nlohmann::json& addon) const {
    return session_.is_gpu() && addon["problem"].is_null() && addon["plugins"].empty();
  }

  // An add-on that is installed for the CPU alone is no fault of a GPU's.
  void add_addon(const std::string& name, bool may_skip) {
    if (kl_addon_open(session_.context(), name.c_str(), nullptr) == KL_OK) {
      addons_.push_back(name);
    } else {
      (may_skip ? skipped_ : unusable_).push_back(formatted("the add-on {}: {}", name, kl_last_error()));
    }
  }

  void run_pass(const Session& session, const Pass& pass) {
    suite_.begin(pass);
    for (const Family* family : families_) family->in_every_pass(suite_, session);
    for (const std::string& addon : addons_) addon_cases(suite_, session, addon);
    suite_.begin({});
  }

  void run_pass_from_host() {
    suite_.begin({.label = ", from the host under a small limit", .all_on_host = true});
    for (const Family* family : families_) family->in_every_pass(suite_, session_with(0, family->small_limit));
    for (const std::string& addon : addons_) addon_cases(suite_, session_with(0, Family{}.small_limit), addon);
    suite_.begin({});
  }

  SelftestResult finish() {
    std::vector<std::string> kernels = session_.kernels("");
    for (const std::string& helper : session_.kernels(kPrepares)) std::erase(kernels, helper);
    SelftestResult result = suite_.finish(kernels, families_.size() == std::size(kFamilies));
    for (const std::string& addon : addons_) result = suite_.finish(addon_kernels(session_, addon), true);
    result.failures.insert(result.failures.end(), unusable_.begin(), unusable_.end());
    result.addons = addons_;
    result.skipped = skipped_;
    return result;
  }

  ContextChoice choice_;
  Scope scope_;
  Session session_;
  Suite suite_;
  std::vector<const Family*> families_;
  std::vector<std::string> addons_;
  std::vector<std::string> skipped_;
  std::vector<std::string> unusable_;
};

}  // namespace

std::vector<std::string> selftest_parts() {
  std::vector<std::string> names;
  for (const Family* family : kFamilies) names.emplace_back(family->name);
  const auto system = nlohmann::json::parse(describe(nullptr, "system"));
  for (const auto& addon : system["addons"]) names.push_back(addon["name"]);
  return names;
}

SelftestResult run_selftest(const ContextChoice& choice, Scope scope, std::string_view family) {
  return Selftest(choice, scope, family).run();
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
