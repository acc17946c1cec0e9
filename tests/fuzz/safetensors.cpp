#include "core/files/safetensors.hpp"

#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet::files;
  // An input may also be a header, a NUL and the data. Its length is then filled in, so that the header can grow.
  std::vector<uint8_t> framed(data, data + size);
  if (const auto end = std::ranges::find(framed, 0); end != framed.end() && framed[0] == '{') {
    const uint64_t length = end - framed.begin();
    framed.erase(end);
    const auto* bytes = reinterpret_cast<const uint8_t*>(&length);
    framed.insert(framed.begin(), bytes, bytes + sizeof(length));
  }
  return kernlet::fuzz::try_reading(framed.data(), framed.size(), [](const MappedFile& file) {
    if (!is_safetensors(file)) return;
    const TensorFile tensors = read_safetensors(file);
    for (const char* method : {"gptq", "awq"}) {
      ModelConfig config;
      config.quantization.present = true;
      config.quantization.method = method;
      kernlet::fuzz::use_every_tensor({tensors, config});
    }
  });
}
