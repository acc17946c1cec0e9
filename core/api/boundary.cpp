#include "core/api/boundary.hpp"

#include <cstdio>

#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

thread_local char last_error[4096];

}  // namespace

kl_call read_call(const kl_call* given) {
  const kl_call call = read_struct("call", given, KL_CALL_NO_ALLOCATION | KL_CALL_WEIGHTS_READY);
  if (call.scratch.bytes > kLargestSize) {
    fail(KL_INVALID, "call.scratch.bytes is {}, which is too large", call.scratch.bytes);
  }
  if (reinterpret_cast<uintptr_t>(call.report) % alignof(kl_report) != 0) {
    fail(KL_INVALID, "call.report is not aligned to {} bytes", alignof(kl_report));
  }
  return call;
}

}  // namespace kernlet

const char* kl_last_error() { return kernlet::last_error; }

kl_status kl_fail(kl_status status, const char* function, const char* text) {
  using namespace kernlet;
  if (function == nullptr) function = "kernlet";
  try {
    const std::string message = printable(formatted("{}: {}", function, text != nullptr ? text : ""));
    std::snprintf(last_error, sizeof(last_error), "%s", message.c_str());
  } catch (...) {
    std::snprintf(last_error, sizeof(last_error), "the host is out of memory");
  }
  log(KL_LOG_DEBUG, last_error);
  return status;
}

kl_status kl_set_log(const char* level, kl_log_function log, void* user) {
  return kernlet::guarded(__func__, [&] { kernlet::set_log(level, log, user); });
}
