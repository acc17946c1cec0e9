// safetensors: the header's length as 8 bytes, a JSON header, and the tensors' bytes with no gaps.
#pragma once

#include "core/files/output_file.hpp"
#include "core/files/tensor_file.hpp"

namespace kernlet::files {

bool is_safetensors(const MappedFile& file);
TensorFile read_safetensors(const MappedFile& file);

struct PlannedTensor {
  std::string name;
  std::string type;
  Shape shape;
  bool is_text = false;  // U8 bytes whose length is known only when they are written.
};

// Takes the tensors in any order, so that the caller holds only one at a time.
class SafetensorsWriter {
 public:
  SafetensorsWriter(OutputFile& file, std::vector<PlannedTensor> tensors, std::map<std::string, std::string> metadata);

  void write(const std::string& name, std::span<const std::byte> bytes);
  // Writes the header and commits the file. Gives its size.
  uint64_t finish();

 private:
  struct Entry {
    PlannedTensor tensor;
    int64_t begin = 0;
    int64_t end = 0;
    bool written = false;
  };

  [[nodiscard]] std::string header() const;

  OutputFile& file_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
  uint64_t header_bytes_ = 0;
  int64_t data_bytes_ = 0;
};

}  // namespace kernlet::files
