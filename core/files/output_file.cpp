#include "core/files/output_file.hpp"

#include <cstdio>
#include <random>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/base/text.hpp"
#include "core/files/inputs.hpp"
#include "core/files/placing.hpp"

namespace kernlet::files {

std::string folder_of(const std::string& path) {
  return system::folder_length(path) == 0 ? "./" : path.substr(0, system::folder_length(path));
}

std::string temporary_beside(const std::string& path) {
  return formatted("{}.kernlet-{:08x}.partial", folder_of(path), std::random_device()());
}

void refuse_output(const std::string& path, int error) {
  if (error == EEXIST) fail(KL_INVALID, "{}: it exists already; pass --force to replace it", path);
  fail(KL_INTERNAL, "{}: cannot write it: {}", path, system_message(error));
}

OutputFile::OutputFile(const std::string& path, bool replace) : path_(path), replace_(replace) {
  const system::FileKind kind = system::status_of(path_).kind;
  // The names of descriptors are links that belong to the system, even where they lead to a regular file.
  const bool is_descriptor = path.starts_with("/dev/std") || path.starts_with("/dev/fd/");
  if (is_descriptor || (kind != system::FileKind::kUnknown && kind != system::FileKind::kRegular))
    fail(KL_INVALID, "{}: it is not a regular file; name a file to write", path_);
  require_no_input_at(path_);
  if (!replace && is_taken(path_)) refuse(EEXIST);
  open_beside(path_, permissions_from_inputs());
}

OutputFile::OutputFile(const Unplaced& place) : path_(place.path) { open_beside(place.neighbour, place.permissions); }

void OutputFile::open_beside(const std::string& neighbour, unsigned permissions) {
  temporary_path_ = temporary_beside(neighbour);
  file_ = open_nameless(folder_of(neighbour));
  if (!file_.is_open()) {
    file_ = system::open_file(temporary_path_, system::Access::kCreate);
    if (!file_.is_open()) refuse(errno);
    has_name_ = true;
  }
  if (const system::FileStatus old = system::status_of(path_); old.kind == system::FileKind::kRegular) {
    set_permissions(file_, old.permissions);
  } else {
    limit_permissions(permissions);
  }
}

OutputFile::~OutputFile() {
  if (has_name_) remove_file(temporary_path_);
}

void OutputFile::write(uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const int64_t written = system::write_some(file_, bytes.data(), bytes.size(), static_cast<int64_t>(offset));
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
  if (!flush_file(file_)) refuse(errno);
}

void OutputFile::limit_permissions(unsigned permissions) {
  set_permissions(file_, system::status_of(file_).permissions & permissions);
}

void OutputFile::commit() {
  require_inputs_unchanged();
  require_no_input_at(path_);
  move_to(path_);
}

void OutputFile::move_to(const std::string& path) {
  flush();
  if (!has_name_) {
    if (!give_name(file_, temporary_path_)) refuse(errno);
    has_name_ = true;
  }
  file_ = Descriptor();  // Windows moves no folder that holds an open file.
  if (!move_file(temporary_path_, path, replace_)) refuse(errno);
  has_name_ = false;
}

}  // namespace kernlet::files
