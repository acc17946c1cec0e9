#ifndef _WIN32
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "plugins/jit/platform.hpp"

namespace kernlet::plugin::jit {

fs::path variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

void* open_library(const fs::path& path) { return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL); }
void close_library(void* library) { dlclose(library); }
void* symbol_in(void* library, const char* name) { return dlsym(library, name); }

fs::path file_holding(const void* address) {
  Dl_info library = {};
  return dladdr(address, &library) != 0 ? library.dli_fname : "";
}

fs::path program_file() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored);
}

fs::path user_cache_folder() {
  if (fs::path chosen = variable("XDG_CACHE_HOME"); chosen.is_absolute()) return chosen;
  const fs::path home = variable("HOME");
  return home.is_absolute() ? home / ".cache" : "";
}

void make_private_folders(const fs::path& folder) {
  fs::path so_far;
  for (const fs::path& part : folder) mkdir((so_far /= part).c_str(), 0700);
}

bool is_writable_by_others(const fs::path& folder) {
  struct stat status = {};
  if (stat(folder.c_str(), &status) != 0) return false;
  return (status.st_uid != geteuid() && status.st_uid != 0) || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

}  // namespace kernlet::plugin::jit
#endif
