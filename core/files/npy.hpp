// NumPy's npy files: a magic string, a version, a header that is a Python dict, and the data.
#pragma once

#include "core/files/output_file.hpp"
#include "core/files/tensor_file.hpp"

namespace kernlet::files {

bool is_npy(const MappedFile& file);

// Versions 1 to 3, of either byte order, in C or Fortran order.
TensorFile read_npy(const MappedFile& file);

// Takes f32 or f16, and commits the file. Gives its size.
uint64_t write_npy(OutputFile& file, const HostArray& array);

}  // namespace kernlet::files
