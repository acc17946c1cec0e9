#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <malloc.h>

#include <algorithm>
#include <bit>

#include "core/base/system.hpp"
#include "core/base/windows.hpp"

namespace kernlet::system {
namespace {

constexpr size_t kLongestPath = 32768;
constexpr size_t kMostAtOnce = 1 << 30;

HANDLE handle_of(int number) { return reinterpret_cast<HANDLE>(_get_osfhandle(number)); }

FileStatus status_of_handle(HANDLE file) {
  if (file == INVALID_HANDLE_VALUE) return {};
  BY_HANDLE_FILE_INFORMATION facts{};  // Wine takes a pipe of Unix for a disk's file, but has none of these for it.
  if (GetFileType(file) != FILE_TYPE_DISK || GetFileInformationByHandle(file, &facts) == FALSE)
    return {.kind = FileKind::kStream};
  const auto joined = [](DWORD high, DWORD low) { return uint64_t{high} << 32 | low; };
  constexpr uint64_t kTicksTo1970 = 116'444'736'000'000'000;  // Of 100 ns, from 1601.
  const uint64_t ticks = joined(facts.ftLastWriteTime.dwHighDateTime, facts.ftLastWriteTime.dwLowDateTime);
  return {.kind = (facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0 ? FileKind::kFolder : FileKind::kRegular,
          .size = static_cast<int64_t>(joined(facts.nFileSizeHigh, facts.nFileSizeLow)),
          .identity = {facts.dwVolumeSerialNumber, joined(facts.nFileIndexHigh, facts.nFileIndexLow)},
          .modified = static_cast<int64_t>((ticks - kTicksTo1970) * 100)};
}

template <class Function, class Pointer>
int64_t transfer(Function function, const Descriptor& file, Pointer data, size_t bytes, int64_t offset) {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  DWORD moved = 0;
  const BOOL result = function(handle_of(file.number()), data, std::min(bytes, kMostAtOnce), &moved,
                               offset == kInTurn ? nullptr : &place);
  return succeeded(result) ? int64_t{moved} : -1;
}

}  // namespace

std::wstring wide(std::string_view text) {
  std::wstring result(text.size(), L'\0');
  result.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), text.size(), result.data(), result.size()));
  return result;
}

std::string narrow(std::wstring_view text) {
  std::string result(3 * text.size(), '\0');
  result.resize(
      WideCharToMultiByte(CP_UTF8, 0, text.data(), text.size(), result.data(), result.size(), nullptr, nullptr));
  return result;
}

bool succeeded(BOOL result) {
  if (result != FALSE) return true;
  switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND: errno = ENOENT; break;
    case ERROR_FILE_EXISTS:
    case ERROR_ALREADY_EXISTS: errno = EEXIST; break;
    case ERROR_ACCESS_DENIED: errno = EACCES; break;
    case ERROR_SHARING_VIOLATION:
    case ERROR_USER_MAPPED_FILE: errno = EBUSY; break;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL: errno = ENOSPC; break;
    case ERROR_NOT_ENOUGH_MEMORY: errno = ENOMEM; break;
    case ERROR_INVALID_NAME: errno = EINVAL; break;
    case ERROR_FILENAME_EXCED_RANGE: errno = ENAMETOOLONG; break;
    case ERROR_HANDLE_EOF:
    case ERROR_NO_DATA:
    case ERROR_BROKEN_PIPE: errno = EPIPE; break;
    default: errno = EIO;
  }
  return false;
}

std::string environment(const char* name) {
  std::wstring value(kLongestPath, L'\0');
  value.resize(GetEnvironmentVariableW(wide(name).c_str(), value.data(), value.size()));
  return narrow(value);
}

int64_t physical_memory() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof(status);
  GlobalMemoryStatusEx(&status);
  return static_cast<int64_t>(status.ullTotalPhys);
}

void* allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
void free_aligned(void* data) { _aligned_free(data); }

uint32_t usable_cores() {
  DWORD_PTR own = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &own, &all);
  return own != 0 ? std::popcount(own) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

// A bare name is never looked for in the working folder or on the PATH. A library that is named by its path may
// have those that it needs beside it.
void* open_library(const std::string& path) {
  const bool has_folder = folder_length(path) > 0;
  const std::string resolved = has_folder ? absolute_path(path) : path;
  const DWORD search = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (has_folder ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0);
  DWORD old_mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &old_mode);  // Or else a bad file opens a dialog.
  HMODULE library = LoadLibraryExW(wide(resolved).c_str(), nullptr, search);
  const DWORD error = GetLastError();
  SetThreadErrorMode(old_mode, nullptr);
  SetLastError(error);
  return library;
}

std::string library_error() {
  const DWORD error = GetLastError();
  return error == ERROR_MOD_NOT_FOUND ? "the library was not found" : "Windows error " + std::to_string(error);
}

void* loaded_library(const char* stem) noexcept { return GetModuleHandleA(stem); }

void close_library(void* library) { FreeLibrary(static_cast<HMODULE>(library)); }

void* symbol_in(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

std::string file_of(void* library) {
  std::wstring name(kLongestPath, L'\0');
  name.resize(GetModuleFileNameW(static_cast<HMODULE>(library), name.data(), name.size()));
  return narrow(name);
}

// It also pins the library, as nodelete does on Linux.
std::string file_holding(const void* address) {
  HMODULE library = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     static_cast<const wchar_t*>(address), &library);
  return library != nullptr ? file_of(library) : "";
}

std::string program_file() { return file_of(nullptr); }

std::string absolute_path(const std::string& path) {
  std::wstring resolved(kLongestPath, L'\0');
  resolved.resize(GetFullPathNameW(wide(path).c_str(), resolved.size(), resolved.data(), nullptr));
  return resolved.empty() ? path : narrow(resolved);
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  WIN32_FIND_DATAW entry{};
  HANDLE listing = FindFirstFileW(wide(folder + "\\*").c_str(), &entry);
  if (listing == INVALID_HANDLE_VALUE) return names;
  do names.push_back(narrow(entry.cFileName));
  while (FindNextFileW(listing, &entry) != FALSE);
  FindClose(listing);
  return names;
}

std::string user_cache_folder() { return environment("LOCALAPPDATA"); }

// A folder inherits its rights, which under the user's profile are private.
void make_private_folder(const std::string& path) { CreateDirectoryW(wide(path).c_str(), nullptr); }
bool is_writable_by_others(const std::string& /*folder*/) { return false; }

Descriptor open_file(const std::string& path, Access access) {
  const bool creates = access == Access::kCreate || access == Access::kScratch;
  const DWORD rights = access == Access::kScratch            ? GENERIC_READ | GENERIC_WRITE
                       : creates || access == Access::kWrite ? GENERIC_WRITE
                                                             : GENERIC_READ;
  const DWORD flags = access == Access::kScratch ? FILE_FLAG_DELETE_ON_CLOSE : creates ? 0 : FILE_FLAG_BACKUP_SEMANTICS;
  HANDLE file = CreateFileW(wide(path).c_str(), rights, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                            creates ? CREATE_NEW : OPEN_EXISTING, flags, nullptr);
  if (!succeeded(file != INVALID_HANDLE_VALUE)) return Descriptor();
  return Descriptor(_open_osfhandle(reinterpret_cast<intptr_t>(file), _O_BINARY | _O_NOINHERIT));
}

Descriptor standard_stream(int number) { return Descriptor(_dup(number)); }

FileStatus status_of(const std::string& path) {
  if (path.starts_with(R"(\\.\pipe\)")) return {.kind = FileKind::kStream};  // Opening it would connect.
  HANDLE file = CreateFileW(wide(path).c_str(), 0, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                            OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (!succeeded(file != INVALID_HANDLE_VALUE)) return {};
  const FileStatus status = status_of_handle(file);
  CloseHandle(file);
  return status;
}

FileStatus status_of(const Descriptor& file) {
  return file.is_open() ? status_of_handle(handle_of(file.number())) : FileStatus{};
}

bool is_terminal(int number) {
  DWORD mode = 0;
  return GetConsoleMode(handle_of(number), &mode) != FALSE;
}

int64_t read_some(const Descriptor& file, void* to, size_t bytes, int64_t offset) {
  const int64_t got = transfer(ReadFile, file, to, bytes, offset);
  return got < 0 && errno == EPIPE ? 0 : got;
}

int64_t write_some(const Descriptor& file, const void* from, size_t bytes, int64_t offset) {
  return transfer(WriteFile, file, from, bytes, offset);
}

std::shared_ptr<void> map_file(const Descriptor& file, size_t bytes) {
  HANDLE mapping = CreateFileMappingW(handle_of(file.number()), nullptr, PAGE_READONLY, 0, 0, nullptr);
  if (!succeeded(mapping != nullptr)) return nullptr;
  void* data = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, bytes);
  const bool is_mapped = succeeded(data != nullptr);
  CloseHandle(mapping);
  return is_mapped ? std::shared_ptr<void>(data, UnmapViewOfFile) : nullptr;
}

}  // namespace kernlet::system
#endif
