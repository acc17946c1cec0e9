// NumPy's npy files: a magic string, a version, a header that is a Python dict, and the data.
#pragma once

#include "core/files/tensor_file.hpp"
#include "core/files/tensor_writer.hpp"

namespace kernlet::files {

bool is_npy(const MappedFile& file);

constexpr size_t kLargestNpyHeader = 12 + 65536;

struct NpyHeader {
  std::string type;
  Shape shape;
  bool is_fortran;
  bool is_big_endian;
  int64_t bytes;  // Its own, after which the data starts.

  [[nodiscard]] bool needs_reordering() const { return (is_fortran && shape.size() > 1) || is_big_endian; }
  // The data in row-major order and little-endian bytes.
  [[nodiscard]] Bytes reordered(std::span<const std::byte> data) const;
};

// Versions 1 to 3, of either byte order, in C or Fortran order. The first needs only the start of a file.
NpyHeader read_npy_header(const MappedFile& file);
TensorFile read_npy(const MappedFile& file);

// These take f32, f64 or f16. The last also commits the file.
std::string npy_header(const std::string& type, const Shape& shape);
std::unique_ptr<TensorWriter> npy_writer(OutputFile& file, const PlannedTensor& tensor);
void write_npy(OutputFile& file, const HostArray& array);

}  // namespace kernlet::files
