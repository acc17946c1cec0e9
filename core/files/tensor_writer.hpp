// Writes tensors whose sizes were planned, in any order and in pieces, so that the caller holds little at a time.
#pragma once

#include <map>

#include "core/base/tensors.hpp"
#include "core/files/output_file.hpp"

namespace kernlet::files {

struct PlannedTensor {
  std::string name;
  std::string type;
  Shape shape;
  bool is_text = false;  // For safetensors: U8 bytes whose length is known only when they are written, at once.
};

class TensorWriter {
 public:
  explicit TensorWriter(OutputFile& file) : file_(file) {}
  TensorWriter(const TensorWriter&) = delete;
  TensorWriter& operator=(const TensorWriter&) = delete;
  virtual ~TensorWriter() = default;

  // The tensor's next bytes.
  virtual void append(const std::string& name, std::span<const std::byte> bytes);
  [[nodiscard]] int64_t bytes_of(const std::string& name) const { return slots.at(name).filled; }
  // Writes the header, and gives the file's size. The caller commits the file.
  uint64_t finish();

 protected:
  // Puts a tensor after those so far. Gives its offset in the data.
  int64_t place(const std::string& name, int64_t bytes, int64_t alignment = 1);
  [[nodiscard]] virtual std::string header() const = 0;

  struct Slot {
    int64_t begin;
    int64_t end;
    int64_t filled = 0;
  };
  std::map<std::string, Slot> slots;
  int64_t data_start = 0;  // The header's size. It is set before the first append.
  int64_t data_bytes = 0;

 private:
  OutputFile& file_;
};

}  // namespace kernlet::files
