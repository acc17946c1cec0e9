// GGUF: typed metadata, a record for each tensor with its fastest axis first, and the tensors' bytes, each aligned.
#pragma once

#include <optional>

#include "core/files/tensor_file.hpp"
#include "core/files/tensor_writer.hpp"

namespace kernlet::files {

struct GgufType {
  uint32_t id;
  const char* name;
  int block_values;
  int block_bytes;
  const char* format = nullptr;  // The core's, if it has one for this type.
  int file_type = -1;            // What general.file_type says of a model that is mostly of this type.

  // Nothing if the rows are not whole blocks, or the size is too large.
  [[nodiscard]] std::optional<int64_t> bytes_of(const Shape& shape) const;
};

// Each gives null if there is none.
const GgufType* gguf_type_named(std::string_view name);
const GgufType* gguf_type_of_format(std::string_view format);
const GgufType* gguf_type_numbered(uint32_t id);

bool is_gguf(const MappedFile& file);
TensorFile read_gguf(const MappedFile& file);
uint32_t gguf_alignment(const TensorFile& file);

// The value as JSON. An array of more than `most` elements becomes a string that gives its length.
std::string gguf_json(const GgufValue& value, uint64_t most = UINT64_MAX);

// It keeps the metadata, but for the entries that say how the model is quantized: general.file_type is now the one
// given.
std::unique_ptr<TensorWriter> gguf_writer(OutputFile& file, const std::vector<PlannedTensor>& tensors,
                                          const TensorFile& source, int file_type);

}  // namespace kernlet::files
