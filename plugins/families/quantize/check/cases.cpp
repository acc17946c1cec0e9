#include "plugins/families/quantize/check/cases.hpp"

namespace kernlet::check {
namespace {

void in_every_pass(Suite& suite, const Session& session) {
  quantize_cases(suite, session);
  search_cases(suite, session);
  fault_cases(suite, session);
  gather_cases(suite, session);
}

}  // namespace

const Family kQuantizeCases{.name = "quantize", .in_every_pass = in_every_pass};

}  // namespace kernlet::check
