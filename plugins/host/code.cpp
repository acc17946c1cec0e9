#include "plugins/host/code.hpp"

#include <map>
#include <mutex>

#include "plugins/host/xz.hpp"

namespace kernlet::plugin {

const void* BuiltCode::image_for(const KernelInfo& kernel) {
  static std::mutex mutex;
  static std::map<const EmbeddedFile*, std::vector<uint8_t>> unpacked;
  const EmbeddedFile& file = *std::ranges::find(contents_.files, std::string_view(kernel.module), &EmbeddedFile::name);
  const std::lock_guard lock(mutex);
  std::vector<uint8_t>& image = unpacked[&file];
  if (image.empty()) image = unpack_xz({reinterpret_cast<const uint8_t*>(file.bytes), file.size});
  if (image.empty())
    throw Failure{KL_INTERNAL, std::string("module ") + file.name + " is damaged; reinstall the plugin"};
  return image.data();
}

}  // namespace kernlet::plugin
