// An operand of a job, and the buffers that it is made of.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/base/operation.hpp"
#include "core/runtime/region.hpp"

namespace kernlet {

struct Operand {
  // A dense tensor has rank 1, rank 2 with its strides set and packed rows, or rank 4 with any strides. Type 0 marks it
  // as absent.
  Operand(const TensorSlot& slot, const kl_tensor& tensor);
  Operand(const QuantizedSlot& slot, const kl_quantized& quantized);
  // An argument of the caller's that is only checked or copied, and so has no place in a job.
  Operand(const char* name, Access access, const kl_tensor& tensor) : Operand(TensorSlot{-1, name, access}, tensor) {}

  [[nodiscard]] bool is_dense() const { return value.format == 0; }
  [[nodiscard]] int buffer_count() const { return is_dense() ? 1 : KL_MAX_PARTS; }
  [[nodiscard]] Region buffer(int part) const;
  [[nodiscard]] std::string buffer_name(int part) const;
  void*& address(int part) { return is_dense() ? value.view.data : value.parts[part].data; }
  // Points a buffer at a packed copy of itself.
  void move_buffer(int part, void* data);

  int index;
  const char* name;
  Access access;
  kl_quantized value;          // A kl_tensor is its view, with format 0 and size 0.
  int64_t most_bytes = 0;      // Of a dense operand in the pieces of this size, if the first's may not be the largest.
  uint32_t in_place = 0;       // A bit for the index of each operand whose very bytes it may overwrite.
  bool may_be_pinned = false;  // In place of the device that it is marked as on.
};

Region region_of(const kl_tensor& tensor);

using Operands = std::vector<Operand>;

// Visits the buffers that have bytes.
void for_each_buffer(const Operands& operands, const std::function<void(const Operand&, int part)>& visit);

// The structs that a backend receives, by their slots. A slot that none has gets an absent one.
std::vector<const void*> pointers_to(const Operands& operands);

const Operand& operand_in(const Operands& operands, const TensorSlot& slot);

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  [[nodiscard]] int64_t length() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Part of a dense operand. Its last axis is `columns`.
kl_tensor slice(const kl_tensor& vector, Range columns);
kl_tensor slice(const kl_tensor& matrix, Range rows, Range columns);

// Part of a quantized tensor, or of a dense matrix, along its first axis, starting at a multiple of cut_step.
kl_quantized slice(const kl_quantized& q, Range range);
int64_t cut_step(const kl_quantized& q);

// The same, counted in values. `q` has rank 1 unless its format is cut between rows.
kl_quantized slice_values(const kl_quantized& q, Range values);
int64_t cut_step_in_values(const kl_quantized& q);

// Such as "parts[KL_PART_CODES]".
std::string part_name(int role);

}  // namespace kernlet
