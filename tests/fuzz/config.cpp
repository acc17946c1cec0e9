#include "core/files/model_config.hpp"

#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet::files;
  return kernlet::fuzz::try_reading(data, size, [](const MappedFile& file) {
    std::ignore = read_config(file);
    const std::string quantized = with_bitsandbytes(file, {}, KL_F16, {"head"});
    const std::string plain = without_quantization({"output", quantized}, KL_F32);
    if (read_config({"output", plain}).quantization.present) std::abort();
  });
}
