#ifdef _WIN32
#include <windows.h>

#include "plugins/jit/platform.hpp"

namespace kernlet::plugin::jit {
namespace {

fs::path file_of(HMODULE module) {
  std::wstring name(32768, L'\0');
  name.resize(GetModuleFileNameW(module, name.data(), name.size()));
  return name;
}

}  // namespace

fs::path variable(const char* name) {
  std::wstring value(32768, L'\0');
  value.resize(GetEnvironmentVariableW(fs::path(name).c_str(), value.data(), value.size()));
  return value;
}

void* open_library(const fs::path& path) {
  const DWORD own_folder = path.is_absolute() ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0;
  return LoadLibraryExW(fs::path(path).make_preferred().c_str(), nullptr,
                        LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | own_folder);
}

void close_library(void* library) { FreeLibrary(static_cast<HMODULE>(library)); }

void* symbol_in(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

fs::path file_holding(const void* address) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                     static_cast<const wchar_t*>(address), &module);
  return file_of(module);
}

fs::path program_file() { return file_of(nullptr); }

fs::path user_cache_folder() { return variable("LOCALAPPDATA"); }

// They inherit their rights, which under the user's profile are private.
void make_private_folders(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
}

bool is_writable_by_others(const fs::path& /*folder*/) { return false; }

}  // namespace kernlet::plugin::jit
#endif
