// The types of GGUF's tensors, and the sizes of their blocks.
#include "core/base/fork.hpp"
#include "core/client/format_info.hpp"
#include "core/files/gguf.hpp"

namespace kernlet::files {
namespace {

// The types that are none of the core's formats.
constexpr GgufType kOtherGgufTypes[] = {{0, "F32", 1, 4, nullptr, 0},
                                        {1, "F16", 1, 2, nullptr, 1},
                                        {30, "BF16", 1, 2, nullptr, 32},
                                        {28, "F64", 1, 8},
                                        {24, "I8", 1, 1},
                                        {25, "I16", 1, 2},
                                        {26, "I32", 1, 4},
                                        {27, "I64", 1, 8},
                                        // This can be listed and copied, but not decoded.
                                        {15, "Q8_K", 256, 292}};

std::vector<GgufType> list_gguf_types() {
  std::vector<GgufType> types;
  for (const FormatInfo& format : every_format()) {
    if (const auto& type = format.gguf) {
      types.push_back({type->number, type->name.c_str(), static_cast<int>(format.column_multiple), type->block_bytes,
                       format.name.c_str(), type->file_type});
    }
  }
  types.insert(types.end(), std::begin(kOtherGgufTypes), std::end(kOtherGgufTypes));
  return types;
}

const std::vector<GgufType>& gguf_types() {
  return made_once([] { return new std::vector(list_gguf_types()); });
}

template <class Matches>
const GgufType* find_type(const Matches& matches) {
  const auto found = std::ranges::find_if(gguf_types(), matches);
  return found != gguf_types().end() ? &*found : nullptr;
}

}  // namespace

std::optional<int64_t> GgufType::bytes_of(const Shape& shape) const {
  if (!checked_size(shape, 8) || (shape.empty() ? 1 : shape.back()) % block_values != 0) return std::nullopt;
  return element_count(shape) / block_values * block_bytes;
}

const GgufType* gguf_type_named(std::string_view name) {
  return find_type([&](const GgufType& type) { return type.name == name; });
}

const GgufType* gguf_type_of_format(std::string_view format) {
  return find_type([&](const GgufType& type) { return type.format != nullptr && type.format == format; });
}

const GgufType* gguf_type_numbered(uint32_t id) {
  return find_type([&](const GgufType& type) { return type.id == id; });
}

}  // namespace kernlet::files
