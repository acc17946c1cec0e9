#include "core/files/npy.hpp"

#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet::files;
  return kernlet::fuzz::try_reading(data, size, [](const MappedFile& file) {
    if (is_npy(file)) kernlet::fuzz::use_every_tensor({read_npy(file), {}});
  });
}
