// An operand of a job, and the buffers that it is made of.
#pragma once

#include <kernlet/kernlet.h>

#include <string>
#include <vector>

#include "core/runtime/region.hpp"

namespace kernlet {

enum class Access : uint8_t {
  kRead,
  kWrite,
  kUpdate,
  kCollect  // In a staged call, room on the device that only the step's `collect` reads. It has no host memory.
};

struct Operand {
  // A dense tensor has rank 1, or rank 2 with its strides set and packed rows. Type 0 marks it as absent.
  Operand(const char* name, Access access, const kl_tensor& tensor);
  Operand(const char* name, Access access, const kl_quantized& quantized);

  [[nodiscard]] bool is_dense() const { return value.format == 0; }
  // The struct that a backend receives.
  [[nodiscard]] const void* pointer() const { return value.size == 0 ? static_cast<const void*>(&value.view) : &value; }

  [[nodiscard]] int buffer_count() const { return is_dense() ? 1 : KL_MAX_PARTS; }
  [[nodiscard]] Region buffer(int index) const;
  [[nodiscard]] std::string buffer_name(int index) const;
  // Points a buffer at a packed copy of itself.
  void move_buffer(int index, void* data);

  const char* name;
  Access access;
  kl_quantized value;      // A kl_tensor is its view, with format 0 and size 0.
  int64_t most_bytes = 0;  // Of a dense operand in the pieces of this size, if the first's may not be the largest.
};

Region region_of(const kl_tensor& tensor);

using Operands = std::vector<Operand>;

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
