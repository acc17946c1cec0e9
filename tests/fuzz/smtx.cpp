#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet::files;
  return kernlet::fuzz::try_reading(data, size,
                                    [](const MappedFile& file) { kernlet::fuzz::use_matrix(read_smtx(file)); });
}
