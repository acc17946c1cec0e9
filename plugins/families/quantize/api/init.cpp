#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "core/base/text.hpp"
#include "core/formats/formats.hpp"

using namespace kernlet;

kl_status kl_quantized_init(kl_quantized* q, const char* format) {
  return guarded(__func__, [&] {
    kl_quantized described = read_struct("q", &required("q", q), kEveryFlag);
    if (q->size < offsetof(kl_quantized, parts) + sizeof(q->parts)) {
      fail(KL_INVALID, "q.size is {}; set it to the size of the struct, {}", q->size, sizeof(kl_quantized));
    }
    const std::string_view name = &required("format", format);
    std::vector<std::string> names;
    described.format = 0;
    EveryFormat::for_each([&]<class Format>(Format) {
      names.emplace_back(Format::kName);
      if (name == Format::kName) described.format = Format::kId;
    });
    if (described.format == 0) fail(KL_UNSUPPORTED, "format is \"{}\"; expected {}", name, join(names, ", "));
    described = lay_out_quantized("q", described);
    q->format = described.format;
    q->block_size = described.block_size;
    q->block_rows = described.block_rows;
    q->scale_dtype = described.scale_dtype;
    std::ranges::copy(described.parts, q->parts);
  });
}
