#ifdef _WIN32
#include <io.h>

#include "core/base/windows.hpp"
#include "core/files/placing.hpp"

namespace kernlet::files {

bool is_taken(const std::string& path) {
  return GetFileAttributesW(system::wide(path).c_str()) != INVALID_FILE_ATTRIBUTES;
}

// Windows has no nameless files, and a new file takes the rights of its folder.
Descriptor open_nameless(const std::string& /*folder*/) { return Descriptor(); }
bool give_name(const Descriptor& /*nameless*/, const std::string& /*path*/) { return false; }
void set_permissions(const Descriptor& /*file*/, unsigned /*permissions*/) {}

bool flush_file(const Descriptor& file) { return _commit(file.number()) == 0; }

bool move_file(const std::string& from, const std::string& to, bool replace) {
  return system::succeeded(
      MoveFileExW(system::wide(from).c_str(), system::wide(to).c_str(), replace ? MOVEFILE_REPLACE_EXISTING : 0));
}

void remove_file(const std::string& path) { DeleteFileW(system::wide(path).c_str()); }

bool make_folder(const std::string& path) {
  return system::succeeded(CreateDirectoryW(system::wide(path).c_str(), nullptr));
}

bool move_folder(const std::string& from, const std::string& to) {
  RemoveDirectoryW(system::wide(to).c_str());
  return move_file(from, to, false);
}

size_t most_open_files() { return 2048; }  // The C runtime's least.

}  // namespace kernlet::files
#endif
