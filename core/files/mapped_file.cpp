#include "core/files/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "core/base/descriptor.hpp"
#include "core/base/text.hpp"

namespace kernlet::files {

MappedFile::MappedFile(const std::string& path, std::string_view contents)
    : path_(std::make_shared<const std::string>(path)), text_(contents) {}

MappedFile::MappedFile(const std::string& path) : MappedFile(path, "") {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!file.is_open() || fstat(file.number(), &status) != 0) refuse("cannot open it: {}", system_message(errno));
  if (S_ISDIR(status.st_mode)) refuse("it is a folder; name a file");
  if (!S_ISREG(status.st_mode)) refuse("it is a pipe or a device; save it to a file first");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) refuse("cannot read it: {}", system_message(errno));
  mapping_ = {data, [size](void* mapped) { munmap(mapped, size); }};
  text_ = {static_cast<const char*>(data), size};
}

}  // namespace kernlet::files
