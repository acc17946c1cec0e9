// The readers that take a stream from start to end: our own in segments, and cuSZp's.
#include <sys/mman.h>

#include "core/check/fields.hpp"
#include "core/files/cuszp.hpp"
#include "core/files/stream_segments.hpp"
#include "tests/fuzz/harness.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kernlet;
  return fuzz::try_reading(data, size, [](const files::MappedFile& file) {
    Bytes bytes(file.bytes().begin(), file.bytes().end());
    const bool is_ours = file.text().starts_with("\x89KLZ");
    if (is_ours) check::reseal(bytes);
    const Descriptor memory(memfd_create("input", 0));
    if (write(memory.number(), bytes.data(), bytes.size()) != std::ssize(bytes)) std::abort();
    files::Source source(formatted("/proc/self/fd/{}", memory.number()));
    if (is_ours) {
      files::SegmentReader reader(source);
      const int64_t count = element_count(reader.info().view);
      reader.read(count / 2, count, compressed::kChunkLength,
                  [](int64_t, std::span<const std::byte> segment) { describe_compressed(segment); });
    } else if (const Bytes facts = source.read_up_to(1); !facts.empty()) {
      const auto choice = std::to_integer<int>(facts[0]);
      files::read_cuszp(source,
                        {static_cast<files::CuszpMode>(choice % 3), choice < 128 ? KL_F32 : KL_F64, 32845, 0.01},
                        [](auto) {});
    }
  });
}
