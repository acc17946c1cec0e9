// The quantized formats as kl_describe lists them, for code that uses the core through its C API.
#pragma once

#include <kernlet/quantize.h>

#include <optional>
#include <string>
#include <vector>

namespace kernlet {

struct FormatInfo {
  // The type that holds the format in a GGUF file. Its blocks have `column_multiple` values.
  struct Gguf {
    std::string name;
    uint32_t number;
    int file_type;  // -1 if there is none.
    int block_bytes;
  };

  std::string name;
  int32_t id;
  int64_t column_multiple;
  bool has_encoder;
  bool has_search;
  int code_alignment;
  int scale_bytes;  // With the default choices. 0 if the scales lie among the codes.
  std::optional<Gguf> gguf;
};

const std::vector<FormatInfo>& every_format();
// Both throw if there is no such format.
const FormatInfo& format_named(const std::string& name);
const FormatInfo& format_of(const kl_quantized& q);

// The type of a part's elements. Codes count as bytes.
int32_t part_dtype(const kl_quantized& q, int role);
// The least alignment that the core accepts for a part.
int64_t part_alignment(const kl_quantized& q, int role);

}  // namespace kernlet
