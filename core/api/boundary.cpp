#include "core/api/boundary.hpp"

#include <cstdio>
#include <new>

#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

constexpr uint32_t kLargestStruct = 4096;

thread_local char last_error[4096];

kl_status store_error(const char* function, kl_status status, const char* text) noexcept {
  try {
    std::snprintf(last_error, sizeof(last_error), "%s: %s", function, printable(text).c_str());
  } catch (...) {
    std::snprintf(last_error, sizeof(last_error), "%s: the host is out of memory", function);
  }
  log(KL_LOG_DEBUG, last_error);
  return status;
}

}  // namespace

kl_status report_current_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return store_error(function, error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return store_error(function, KL_NO_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return store_error(function, KL_INTERNAL, error.what());
  } catch (...) {
    return store_error(function, KL_INTERNAL, "an unknown exception");
  }
}

void read_growable(const char* name, const void* given, void* copy, uint32_t known_size, uint32_t known_flags) {
  struct {
    uint32_t size;
    uint32_t flags;
  } head{};
  std::memcpy(&head.size, given, sizeof(head.size));
  // Every size that a struct has ever had is a multiple of 8, so no field is cut in two.
  if (head.size < sizeof(head) || head.size > kLargestStruct || head.size % 8 != 0) {
    fail(KL_INVALID, "{}.size is {}; set it to the size of the struct, {}", name, head.size, known_size);
  }
  std::memcpy(&head, given, sizeof(head));
  if ((head.flags & ~known_flags) != 0) {
    fail(KL_UNSUPPORTED, "{}.flags holds {:#x}, which this version does not know", name, head.flags & ~known_flags);
  }
  const auto* bytes = static_cast<const unsigned char*>(given);
  for (uint32_t at = known_size; at < head.size; ++at) {
    if (bytes[at] != 0) fail(KL_UNSUPPORTED, "{} sets a field at byte {}, which this version does not know", name, at);
  }
  std::memcpy(copy, given, std::min(head.size, known_size));
}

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

kl_status kl_set_log(const char* level, kl_log_function log, void* user) {
  return kernlet::guarded(__func__, [&] { kernlet::set_log(level, log, user); });
}
