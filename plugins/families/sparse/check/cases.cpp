#include "plugins/families/sparse/check/cases.hpp"

namespace kernlet::check {
namespace {

void in_every_pass(Suite& suite, const Session& session) {
  sparse_product_cases(suite, session);
  sparse_attention_cases(suite, session);
}

}  // namespace

const Family kSparseCases{.name = "sparse", .in_every_pass = in_every_pass};

}  // namespace kernlet::check
