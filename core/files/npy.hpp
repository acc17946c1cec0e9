// NumPy's npy files: a magic string, a version, a header that is a Python dict, and the data.
#pragma once

#include "core/files/tensor_file.hpp"
#include "core/files/tensor_writer.hpp"

namespace kernlet::files {

bool is_npy(const MappedFile& file);

// Versions 1 to 3, of either byte order, in C or Fortran order.
TensorFile read_npy(const MappedFile& file);

// These take f32 or f16. The second also commits the file.
std::unique_ptr<TensorWriter> npy_writer(OutputFile& file, const PlannedTensor& tensor);
void write_npy(OutputFile& file, const HostArray& array);

}  // namespace kernlet::files
