#ifndef _WIN32
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <thread>

#include "core/base/system.hpp"

namespace kernlet::system {
namespace {

FileStatus status_from(int result, const struct stat& status) {
  if (result != 0) return {};
  const FileKind kind = S_ISREG(status.st_mode)                               ? FileKind::kRegular
                        : S_ISDIR(status.st_mode)                             ? FileKind::kFolder
                        : S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode) ? FileKind::kStream
                                                                              : FileKind::kOther;
  const auto modified = static_cast<uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000 + status.st_mtim.tv_nsec;
  return {kind, status.st_size, status.st_mode & 0777, {status.st_dev, status.st_ino}, static_cast<int64_t>(modified)};
}

}  // namespace

std::string environment(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

int64_t physical_memory() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }
void* allocate_aligned(size_t alignment, size_t bytes) { return std::aligned_alloc(alignment, bytes); }
void free_aligned(void* data) { std::free(data); }

uint32_t usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return static_cast<uint32_t>(CPU_COUNT(&allowed));
  return std::max(1U, std::thread::hardware_concurrency());
}

void* open_library(const std::string& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); }

std::string library_error() {
  const char* text = dlerror();
  return text != nullptr ? text : "";
}

void* loaded_library(const char* stem) noexcept {
  struct Search {
    std::string_view stem;
    const char* path = nullptr;
  } search{stem};
  // A wheel's copy has a hash after a dash, as in libname-0a1b2c3d.so.0.
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* own) {
    Search& wanted = *static_cast<Search*>(own);
    std::string_view name = library->dlpi_name;
    name.remove_prefix(folder_length(name));
    if (!name.starts_with("lib") || !name.substr(3).starts_with(wanted.stem)) return 0;
    name.remove_prefix(3 + wanted.stem.size());
    const bool has_hash = name.starts_with('-') && name.find_first_not_of("0123456789abcdef", 1) == 9;
    if (name.substr(has_hash ? 9 : 0).starts_with(".so")) wanted.path = library->dlpi_name;
    return wanted.path != nullptr ? 1 : 0;
  };
  dl_iterate_phdr(visit, &search);
  return search.path != nullptr ? dlopen(search.path, RTLD_NOW | RTLD_NOLOAD) : nullptr;
}

void close_library(void* library) { dlclose(library); }
void* symbol_in(void* library, const char* name) { return dlsym(library, name); }

std::string file_of(void* library) {
  link_map* loaded = nullptr;
  return dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0 ? loaded->l_name : "";
}

std::string file_holding(const void* address) {
  Dl_info library = {};
  return dladdr(address, &library) != 0 ? library.dli_fname : "";
}

std::string program_file() {
  char target[PATH_MAX];
  const ssize_t length = readlink("/proc/self/exe", target, sizeof(target));
  return length > 0 ? std::string(target, length) : "";
}

std::string absolute_path(const std::string& path) {
  char resolved[PATH_MAX];
  return realpath(path.c_str(), resolved) != nullptr ? resolved : path;
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) names.emplace_back(entry->d_name);
  return names;
}

std::string user_cache_folder() {
  if (std::string chosen = environment("XDG_CACHE_HOME"); chosen.starts_with('/')) return chosen;
  const std::string home = environment("HOME");
  return home.starts_with('/') ? home + "/.cache" : "";
}

void make_private_folder(const std::string& path) { mkdir(path.c_str(), 0700); }

bool is_writable_by_others(const std::string& folder) {
  struct stat status = {};
  if (stat(folder.c_str(), &status) != 0) return false;
  return (status.st_uid != geteuid() && status.st_uid != 0) || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

Descriptor open_file(const std::string& path, Access access) {
  constexpr int kFlags[] = {O_RDONLY, O_RDONLY | O_NONBLOCK, O_WRONLY | O_NOCTTY, O_WRONLY | O_CREAT | O_EXCL,
                            O_RDWR | O_CREAT | O_EXCL};
  const bool is_scratch = access == Access::kScratch;
  Descriptor file(open(path.c_str(), kFlags[static_cast<int>(access)] | O_CLOEXEC, is_scratch ? 0600 : 0666));
  if (is_scratch && file.is_open()) unlink(path.c_str());
  return file;
}

Descriptor standard_stream(int number) { return Descriptor(dup(number)); }

FileStatus status_of(const std::string& path) {
  struct stat status = {};
  return status_from(stat(path.c_str(), &status), status);
}

FileStatus status_of(const Descriptor& file) {
  struct stat status = {};
  return status_from(file.is_open() ? fstat(file.number(), &status) : -1, status);
}

bool is_terminal(int number) { return isatty(number) != 0; }

int64_t read_some(const Descriptor& file, void* to, size_t bytes, int64_t offset) {
  return offset == kInTurn ? read(file.number(), to, bytes) : pread(file.number(), to, bytes, offset);
}

int64_t write_some(const Descriptor& file, const void* from, size_t bytes, int64_t offset) {
  return offset == kInTurn ? write(file.number(), from, bytes) : pwrite(file.number(), from, bytes, offset);
}

std::shared_ptr<void> map_file(const Descriptor& file, size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) return nullptr;
  return {data, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

}  // namespace kernlet::system
#endif
