// safetensors: the header's length as 8 bytes, a JSON header, and the tensors' bytes with no gaps.
#pragma once

#include "core/files/tensor_file.hpp"
#include "core/files/tensor_writer.hpp"

namespace kernlet::files {

bool is_safetensors(const MappedFile& file);
TensorFile read_safetensors(const MappedFile& file);

std::unique_ptr<TensorWriter> safetensors_writer(OutputFile& file, std::vector<PlannedTensor> tensors,
                                                 std::map<std::string, std::string> metadata);

}  // namespace kernlet::files
