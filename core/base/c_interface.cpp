#include "core/base/c_interface.hpp"

#include <algorithm>
#include <cstring>
#include <new>

namespace kernlet {

kl_status report_current_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return kl_fail(error.status(), function, error.what());
  } catch (const std::bad_alloc&) {
    return kl_fail(KL_NO_MEMORY, function, "the host is out of memory");
  } catch (const std::exception& error) {
    return kl_fail(KL_INTERNAL, function, error.what());
  } catch (...) {
    return kl_fail(KL_INTERNAL, function, "an unknown exception");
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

void give_text(const std::string& text, char* json, uint64_t capacity, uint64_t* needed) {
  required("needed", needed) = text.size() + 1;
  if (capacity == 0) return;
  if (capacity < *needed) fail(KL_INVALID, "capacity is {}, and the text needs {} bytes", capacity, *needed);
  std::memcpy(&required("json", json), text.c_str(), *needed);
}

}  // namespace kernlet
