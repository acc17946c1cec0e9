#include "plugins/families/matmul/check/cases.hpp"

namespace kernlet::check {
namespace {

void in_every_pass(Suite& suite, const Session& session) {
  matmul_cases(suite, session);
  eight_bit_cases(suite, session);
  expert_cases(suite, session);
  layer_cases(suite, session);
}

void once(Suite& suite, const Session& session, const ContextChoice& choice, Scope scope) {
  rounding_cases(suite, session);
  plan_cases(suite, session);
  if (scope == Scope::kQuick) return;
  call_cases(suite, session);
  limit_cases(suite, choice);
  if (scope == Scope::kLarge) large_cases(suite, session);
}

}  // namespace

const Family kMatmulCases{.name = "matmul", .in_every_pass = in_every_pass, .once = once};

}  // namespace kernlet::check
