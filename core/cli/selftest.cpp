#include "core/check/selftest.hpp"

#include <nlohmann/json.hpp>

#include "core/base/text.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {

int selftest(const Options& options) {
  const kl::Context chosen = create_context(options.context);
  const Json context = Json::parse(describe(chosen.get(), "context"));
  check::Scope scope = options.large ? check::Scope::kLarge : check::Scope::kUsual;
  if (options.quick) scope = check::Scope::kQuick;
  ContextChoice choice = options.context;
  choice.device = context["device"];
  const check::SelftestResult result = check::run_selftest(choice, scope, options.family);
  if (options.json) {
    print_json({{"device", context["device"]},
                {"backend", context["backend"]},
                {"passed", result.passed},
                {"failed", result.failures.size()},
                {"failures", result.failures},
                {"skipped", result.skipped},
                {"addons", result.addons},
                {"kernels", result.kernels}});
  } else {
    for (const std::string& failure : result.failures) print_line(formatted("FAILED {}", failure));
    for (const std::string& reason : result.skipped) print_line(formatted("SKIPPED {}", reason));
    print_line(formatted("Checked {} kernels on {}.", result.kernels.size(), device_text(context)));
    if (!result.addons.empty()) print_line(formatted("Add-ons among them: {}.", join(result.addons, ", ")));
    print_line(formatted("selftest: {} passed, {} failed", result.passed, result.failures.size()));
  }
  return result.failures.empty() ? 0 : 1;
}

}  // namespace kernlet::cli
