#include "core/files/gguf.hpp"

#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet::files;
  return kernlet::fuzz::try_reading(data, size, [](const MappedFile& file) {
    if (is_gguf(file)) kernlet::fuzz::use_every_tensor({read_gguf(file), {}});
  });
}
