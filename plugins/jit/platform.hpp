// What the jit plugin needs from the operating system.
#pragma once

#include <filesystem>

namespace kernlet::plugin::jit {

namespace fs = std::filesystem;

#ifdef _WIN32
constexpr char kListSeparator = ';';
#else
constexpr char kListSeparator = ':';
#endif

// The core's paths are UTF-8. On Windows std::filesystem would read a plain string in another encoding.
inline fs::path from_utf8(std::string_view text) { return std::u8string(text.begin(), text.end()); }
inline std::string to_utf8(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

// Empty if it is unset, or if the process runs with raised privileges.
fs::path variable(const char* name);

// Null if it does not load.
void* open_library(const fs::path& path);
void close_library(void* library);
void* symbol_in(void* library, const char* name);
// The library that holds the address, and the program.
fs::path file_holding(const void* address);
fs::path program_file();

// Where programs keep this user's caches. Empty if there is no such place.
fs::path user_cache_folder();
// With those above it. Only this user may enter the new ones.
void make_private_folders(const fs::path& folder);
// Whether a user other than this one or the administrator could have put files there.
bool is_writable_by_others(const fs::path& folder);

}  // namespace kernlet::plugin::jit
