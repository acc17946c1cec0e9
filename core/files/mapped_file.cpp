#include "core/files/mapped_file.hpp"

#include "core/base/system.hpp"
#include "core/base/text.hpp"

namespace kernlet::files {

MappedFile::MappedFile(const std::string& path, std::string_view contents)
    : path_(std::make_shared<const std::string>(path)), text_(contents) {}

MappedFile::MappedFile(const std::string& path) : MappedFile(path, "") {
  const Descriptor file = system::open_file(path, system::Access::kReadAtOnce);
  const system::FileStatus status = system::status_of(file);
  if (status.kind == system::FileKind::kUnknown) refuse("cannot open it: {}", system_message(errno));
  if (status.kind == system::FileKind::kFolder) refuse("it is a folder; name a file");
  if (status.kind != system::FileKind::kRegular) refuse("it is a pipe or a device; save it to a file first");
  const auto size = static_cast<size_t>(status.size);
  if (size == 0) return;
  mapping_ = system::map_file(file, size);
  if (!mapping_) refuse("cannot read it: {}", system_message(errno));
  text_ = {static_cast<const char*>(mapping_.get()), size};
}

}  // namespace kernlet::files
