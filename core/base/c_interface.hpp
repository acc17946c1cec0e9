// The edge of a C API: exceptions become statuses, and the caller's structs become ours.
#pragma once

#include <string>

#include "core/base/error.hpp"

namespace kernlet {

// Call it in a handler. Stores the exception's message as this thread's, and gives its status.
kl_status report_current_exception(const char* function) noexcept;

template <class Body>
kl_status guarded(const char* function, const Body& body) noexcept {
  try {
    body();
    return KL_OK;
  } catch (...) {
    return report_current_exception(function);
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) fail(KL_INVALID, "{} is NULL", name);
  return *pointer;
}

constexpr uint32_t kLargestStruct = 4096;

// Checks the size and the flags that begin every growable struct, and copies the part that `known_size` covers.
void read_growable(const char* name, const void* given, void* copy, uint32_t known_size, uint32_t known_flags);

// A null pointer gives the defaults.
template <class T>
T read_struct(const char* name, const T* given, uint32_t known_flags = 0) {
  T copy{};
  if (given != nullptr) read_growable(name, given, &copy, sizeof(T), known_flags);
  copy.size = sizeof(T);
  return copy;
}

// As kl_describe hands out its text.
void give_text(const std::string& text, char* json, uint64_t capacity, uint64_t* needed);

}  // namespace kernlet
