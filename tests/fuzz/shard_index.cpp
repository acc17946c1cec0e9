#include "core/files/folder.hpp"

#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet::files;
  return kernlet::fuzz::try_reading(data, size, [](const MappedFile& file) {
    for (const auto& [name, shard] : read_index(file)) {
      if (shard.starts_with("/") || shard.starts_with("../") || shard == "..") std::abort();
    }
  });
}
