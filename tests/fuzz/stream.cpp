#include "core/check/fields.hpp"
#include "tests/fuzz/harness.hpp"

namespace kernlet::fuzz {
namespace {

// A range must be a part of the whole.
void decode_every_way(std::span<const std::byte> stream) {
  static const kl::Context kContext = create_context({.device = "cpu"});
  const HostArray whole = decompress_on_host(kContext.get(), stream);
  const int64_t first = whole.count() / 3;
  const HostArray part(whole.dtype, {whole.count() / 2});
  kl::check(decompress_into(kContext.get(), byte_tensor(stream), part.tensor(), first));
  if (!std::equal(part.bytes.begin(), part.bytes.end(), whole.bytes.begin() + first * element_bytes(whole.dtype)))
    std::abort();
}

}  // namespace
}  // namespace kernlet::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return kernlet::fuzz::try_reading(data, size, [](const kernlet::files::MappedFile& file) {
    // Otherwise hardly any change would get past the checksums.
    kernlet::Bytes stream(file.bytes().begin(), file.bytes().end());
    kernlet::check::reseal(stream);
    kernlet::fuzz::decode_every_way(stream);
  });
}
