#include "core/files/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <random>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace kernlet::files {
namespace {

constexpr mode_t kMode = 0666;  // Less the umask.

bool exists(const std::string& path) {
  struct stat status = {};
  return lstat(path.c_str(), &status) == 0;
}

}  // namespace

std::string folder_of(const std::string& path) {
  return path.find('/') == std::string::npos ? "./" : path.substr(0, path.rfind('/') + 1);
}

std::string temporary_beside(const std::string& path) {
  return formatted("{}.kernlet-{:08x}.partial", folder_of(path), std::random_device()());
}

void refuse_output(const std::string& path, int error) {
  if (error == EEXIST) fail(KL_INVALID, "{}: it exists already; pass --force to replace it", path);
  fail(KL_INTERNAL, "{}: cannot write it: {}", path, system_message(error));
}

OutputFile::OutputFile(const std::string& path, bool replace) : path_(path), replace_(replace) {
  struct stat old = {};
  const bool replaces = stat(path_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) fail(KL_INVALID, "{}: it is not a regular file; name a file to write", path_);
  if (!replace && exists(path_)) refuse(EEXIST);
  open_beside_path();
  if (replaces) fchmod(file_.number(), old.st_mode & 0777);
}

OutputFile::OutputFile(const Unplaced& place) : path_(place.path) { open_beside_path(); }

void OutputFile::open_beside_path() {
  temporary_path_ = temporary_beside(path_);
  if (access("/proc/self/fd", X_OK) == 0) {
    file_ = Descriptor(open(folder_of(path_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kMode));
  }
  if (!file_.is_open()) {
    file_ = Descriptor(open(temporary_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kMode));
    if (!file_.is_open()) refuse(errno);
    has_name_ = true;
  }
}

OutputFile::~OutputFile() {
  if (has_name_) unlink(temporary_path_.c_str());
}

void OutputFile::write(uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file_.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) refuse(errno);
    offset += written;
    bytes = bytes.subspan(written);
  }
}

void OutputFile::resize(uint64_t bytes) {
  if (ftruncate(file_.number(), static_cast<off_t>(bytes)) != 0) refuse(errno);
}

void OutputFile::flush() {
  if (fsync(file_.number()) != 0) refuse(errno);
}

void OutputFile::commit_as(const std::string& path) {
  flush();
  if (!has_name_) {
    const std::string own_path = formatted("/proc/self/fd/{}", file_.number());
    if (linkat(AT_FDCWD, own_path.c_str(), AT_FDCWD, temporary_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) refuse(errno);
    has_name_ = true;
  }
  // A link fails if the path has appeared meanwhile. Not every file system has links.
  if (!replace_ && link(temporary_path_.c_str(), path.c_str()) == 0) return;
  if (!replace_ && exists(path)) refuse(EEXIST);
  if (std::rename(temporary_path_.c_str(), path.c_str()) != 0) refuse(errno);
  has_name_ = false;
}

}  // namespace kernlet::files
