#include "loader/plugin_library.hpp"

#ifdef _WIN32
#include "core/base/windows.hpp"
#else
#include <sys/mman.h>
#include <sys/sendfile.h>
#endif

#include "core/base/error.hpp"
#include "core/base/system.hpp"

namespace kernlet {
namespace {

void require_same_build(const Descriptor& now, const PluginFile& file) {
  if (build_of(now) != file.record.build) fail(KL_NO_BACKEND, "it changed while it was being loaded; try again");
}

}  // namespace

#ifdef _WIN32

// A loaded file cannot be overwritten, but it can be renamed to make room. The newcomer is then loaded from a copy in
// the user's temporary folder.
void* open_plugin_library(PluginFile& file, Descriptor& /*kept*/) {
  std::string path = system::absolute_path(file.path);
  if (GetModuleHandleW(system::wide(path).c_str()) != nullptr) {
    std::wstring folder(MAX_PATH + 1, L'\0');
    folder.resize(GetTempPathW(folder.size(), folder.data()));
    const size_t identity = std::hash<std::string>()(file.record.name + file.record.build);
    const std::string copy = formatted("{}kernlet-{:x}.dll", system::narrow(folder), identity);
    // It fails if another process runs the same copy.
    CopyFileW(system::wide(path).c_str(), system::wide(copy).c_str(), FALSE);
    path = copy;
  }
  require_same_build(system::open_file(path, system::Access::kRead), file);
  return system::open_library(path);
}

#else

namespace {

// A copy in memory, so that overwriting the file cannot change code that is running. Closed if the system allows none.
Descriptor private_copy(const PluginFile& file) {
  Descriptor copy(memfd_create(("kernlet-" + file.record.name).c_str(), MFD_CLOEXEC));
  off_t offset = 0;
  for (ssize_t sent = 1; sent != 0;) {
    sent = sendfile(copy.number(), file.descriptor.number(), &offset, 1 << 30);
    if (sent < 0) return Descriptor();
  }
  require_same_build(copy, file);
  return copy;
}

}  // namespace

// A descriptor that stays open gives each build a path of its own.
void* open_plugin_library(PluginFile& file, Descriptor& kept) {
  // By number, since a debugger opens the same path, and would take "self" to mean its own descriptors.
  const std::string descriptors = system::absolute_path("/proc/self/fd");
  if (access(descriptors.c_str(), X_OK) != 0) return system::open_library(file.path);
  Descriptor copy = private_copy(file);
  for (Descriptor* source : {&copy, &file.descriptor}) {
    if (!source->is_open()) continue;
    if (void* library = system::open_library(formatted("{}/{}", descriptors, source->number()))) {
      kept = std::move(*source);
      return library;
    }
  }
  return nullptr;
}

#endif

}  // namespace kernlet
