// The types of GGUF's tensors, and the sizes of their blocks.
#include "core/files/gguf.hpp"

namespace kernlet::files {
namespace {

constexpr GgufType kGgufTypes[] = {{0, "F32", 1, 4, nullptr, 0},
                                   {1, "F16", 1, 2, nullptr, 1},
                                   {30, "BF16", 1, 2, nullptr, 32},
                                   {28, "F64", 1, 8},
                                   {24, "I8", 1, 1},
                                   {25, "I16", 1, 2},
                                   {26, "I32", 1, 4},
                                   {27, "I64", 1, 8},
                                   {2, "Q4_0", 32, 18, "q4_0", 2},
                                   {3, "Q4_1", 32, 20, "q4_1", 3},
                                   {6, "Q5_0", 32, 22, "q5_0", 8},
                                   {7, "Q5_1", 32, 24, "q5_1", 9},
                                   {8, "Q8_0", 32, 34, "q8_0", 7},
                                   {10, "Q2_K", 256, 84, "q2_k"},
                                   {11, "Q3_K", 256, 110, "q3_k"},
                                   {12, "Q4_K", 256, 144, "q4_k", 14},
                                   {13, "Q5_K", 256, 176, "q5_k", 16},
                                   {14, "Q6_K", 256, 210, "q6_k", 18},
                                   {20, "IQ4_NL", 32, 18, "iq4_nl"},
                                   {23, "IQ4_XS", 256, 136, "iq4_xs"},
                                   {39, "MXFP4", 32, 17, "mxfp4_gguf"},
                                   // These can be listed and copied.
                                   {15, "Q8_K", 256, 292},
                                   {16, "IQ2_XXS", 256, 66},
                                   {17, "IQ2_XS", 256, 74},
                                   {18, "IQ3_XXS", 256, 98},
                                   {19, "IQ1_S", 256, 50},
                                   {21, "IQ3_S", 256, 110},
                                   {22, "IQ2_S", 256, 82},
                                   {29, "IQ1_M", 256, 56},
                                   {34, "TQ1_0", 256, 54},
                                   {35, "TQ2_0", 256, 66},
                                   {40, "NVFP4", 64, 36},
                                   {41, "Q1_0", 128, 18}};

template <class Matches>
const GgufType* find_type(const Matches& matches) {
  const auto* found = std::ranges::find_if(kGgufTypes, matches);
  return found != std::end(kGgufTypes) ? found : nullptr;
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
