// What differs between operating systems. Text and paths are UTF-8, and a failure sets errno. The jit plugin
// links this too, so it depends on nothing else of the core.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/base/descriptor.hpp"

namespace kernlet::system {

#ifdef _WIN32
constexpr char kListSeparator = ';';
constexpr std::string_view kSlashes = "/\\";
constexpr std::string_view kLibrarySuffix = ".dll";
#else
constexpr char kListSeparator = ':';
constexpr std::string_view kSlashes = "/";
constexpr std::string_view kLibrarySuffix = ".so";
#endif

// Empty if the variable is unset, or if the process runs with raised privileges.
std::string environment(const char* name);

int64_t physical_memory();
void* allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void* data);

// The cores that this process may run on.
uint32_t usable_cores();

// Null if it does not load, and `library_error` then says why.
void* open_library(const std::string& path);
std::string library_error();
// A library that the process has loaded already, from any folder and of any version. `stem` has no "lib" and no suffix.
// Null if there is none.
void* loaded_library(const char* stem) noexcept;
void close_library(void* library);
void* symbol_in(void* library, const char* name);

// The file that a library, the library that holds an address, or the program came from. Empty if that is not known.
std::string file_of(void* library);
std::string file_holding(const void* address);
std::string program_file();

// The path as it is if it cannot be resolved.
std::string absolute_path(const std::string& path);
inline size_t folder_length(std::string_view path) { return path.find_last_of(kSlashes) + 1; }

// In any order. None if it cannot be listed.
std::vector<std::string> names_in(const std::string& folder);

// Where programs keep this user's caches. Empty if there is no such place.
std::string user_cache_folder();
// Only this user may enter it. Nothing happens if it exists or cannot be made.
void make_private_folder(const std::string& path);
// Whether a user other than this one or the administrator could have put files there.
bool is_writable_by_others(const std::string& folder);

enum class Access : uint8_t {
  kRead,
  kReadAtOnce,  // Opening a named pipe does not wait for a writer.
  kWrite,       // To a pipe or a device.
  kCreate,      // A file that must be new.
  kScratch,     // The same, to read too. It is private, and goes when it is closed.
};
Descriptor open_file(const std::string& path, Access access);
// A copy of standard input or output, for bytes.
Descriptor standard_stream(int number);

enum class FileKind : uint8_t { kUnknown, kRegular, kFolder, kStream, kOther };
struct FileStatus {
  FileKind kind = FileKind::kUnknown;
  int64_t size = 0;
  unsigned permissions = 0;
  std::pair<uint64_t, uint64_t> identity = {};  // The volume, and the file's number on it. Links share it.
  int64_t modified = 0;                         // In nanoseconds since 1970.
};
FileStatus status_of(const std::string& path);
FileStatus status_of(const Descriptor& file);
bool is_terminal(int number);

// As pread and pwrite, or with no offset as read and write. On Windows all move the file's position.
constexpr int64_t kInTurn = -1;
int64_t read_some(const Descriptor& file, void* to, size_t bytes, int64_t offset = kInTurn);
int64_t write_some(const Descriptor& file, const void* from, size_t bytes, int64_t offset = kInTurn);

// For reading. Null if it fails.
std::shared_ptr<void> map_file(const Descriptor& file, size_t bytes);

}  // namespace kernlet::system
