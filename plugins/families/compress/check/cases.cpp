#include "plugins/families/compress/check/cases.hpp"

namespace kernlet::check {
namespace {

void in_every_pass(Suite& suite, const Session& session) {
  compress_cases(suite, session);
  damage_cases(suite, session);
}

}  // namespace

// A brick alone has 128 KiB.
const Family kCompressCases{.name = "compress", .in_every_pass = in_every_pass, .small_limit = "768KiB"};

}  // namespace kernlet::check
