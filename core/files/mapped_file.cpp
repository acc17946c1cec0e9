#include "core/files/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "core/base/descriptor.hpp"
#include "core/base/text.hpp"

namespace kernlet::files {

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
  const Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!file.is_open() || fstat(file.number(), &status) != 0) refuse("cannot open it: {}", system_message(errno));
  if (S_ISDIR(status.st_mode)) refuse("it is a folder; name a .safetensors or .npy file");
  if (!S_ISREG(status.st_mode)) refuse("it is a pipe or a device; save it to a file first");
  if (status.st_size == 0) refuse("it is empty");
  size_ = static_cast<size_t>(status.st_size);
  void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) refuse("cannot read it: {}", system_message(errno));
  mapping_ = {data, [size = size_](void* mapped) { munmap(mapped, size); }};
}

}  // namespace kernlet::files
