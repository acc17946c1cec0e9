#include "core/files/tensor_writer.hpp"

#include "core/base/error.hpp"

namespace kernlet::files {

int64_t TensorWriter::place(const std::string& name, int64_t bytes, int64_t alignment) {
  const int64_t begin = data_bytes;
  if (!slots.emplace(name, Slot{begin, begin + bytes}).second) {
    fail(KL_INVALID, "the output would have two tensors named \"{}\"", name);
  }
  data_bytes = round_up(begin + bytes, alignment);
  return begin;
}

void TensorWriter::append(const std::string& name, std::span<const std::byte> bytes) {
  Slot& slot = slots.at(name);
  const int64_t at = slot.begin + slot.filled;
  if (at + std::ssize(bytes) > slot.end) fail(KL_INTERNAL, "tensor \"{}\" is larger than planned", name);
  file_.write(data_start + at, bytes);
  slot.filled += std::ssize(bytes);
}

uint64_t TensorWriter::finish() {
  for (const auto& [name, slot] : slots) {
    if (slot.begin + slot.filled != slot.end) fail(KL_INTERNAL, "tensor \"{}\" was not written in full", name);
  }
  file_.write(0, header());
  file_.resize(data_start + data_bytes);
  return data_start + data_bytes;
}

}  // namespace kernlet::files
