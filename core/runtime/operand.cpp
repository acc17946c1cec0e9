#include "core/runtime/operand.hpp"

#include <numeric>

#include "core/base/tensors.hpp"
#include "core/formats/formats.hpp"

namespace kernlet {
namespace {

static_assert(kNested == +KL_QUANTIZED_NESTED && kZeroPoints == +KL_QUANTIZED_ZERO_POINTS &&
              kReordered == +KL_QUANTIZED_REORDERED && kWhole == KL_BLOCK_WHOLE);
static_assert(+kCodes == KL_PART_CODES && +kScales == KL_PART_SCALES && +kScaleScales == KL_PART_SCALE_SCALES &&
              +kScaleTable == KL_PART_SCALE_TABLE && +kScaleOffset == KL_PART_SCALE_OFFSET &&
              +kTable == KL_PART_TABLE && +kZeros == KL_PART_ZEROS && +kColumnOrder == KL_PART_COLUMN_ORDER);

// The values that one index of the first axis stands for.
int64_t values_per_index(const kl_quantized& q) { return element_count(shape_of(q.view).subspan(1)); }

}  // namespace

Operand::Operand(const char* name, Access access, const kl_tensor& tensor) : name(name), access(access), value{} {
  value.view = tensor;
}

Operand::Operand(const char* name, Access access, const kl_quantized& quantized)
    : name(name), access(access), value(quantized) {}

Region Operand::buffer(int index) const {
  return is_dense() ? region_of(value.view)
                    : Region{value.parts[index].data, static_cast<int64_t>(value.parts[index].bytes)};
}

Region region_of(const kl_tensor& tensor) {
  const int64_t size = element_bytes(tensor.dtype);
  if (tensor.rank < 2) return {tensor.data, tensor.shape[0] * size};
  return {tensor.data, tensor.shape[1] * size, tensor.shape[0], tensor.strides[0] * size};
}

std::string Operand::buffer_name(int index) const {
  return is_dense() ? name : formatted("{}.{}", name, part_name(index));
}

void Operand::move_buffer(int index, void* data) {
  if (is_dense()) {
    value.view.data = data;
    if (value.view.rank == 2) value.view.strides[0] = value.view.shape[1];
  } else {
    value.parts[index].data = data;
  }
}

kl_tensor slice(const kl_tensor& vector, Range columns) {
  if (vector.dtype == 0) return vector;
  kl_tensor part = vector;
  part.data = advance(vector.data, columns.begin * element_bytes(vector.dtype));
  part.shape[part.rank - 1] = columns.length();
  return part;
}

kl_tensor slice(const kl_tensor& matrix, Range rows, Range columns) {
  kl_tensor part = slice(matrix, columns);
  part.data = advance(part.data, rows.begin * matrix.strides[0] * element_bytes(matrix.dtype));
  part.shape[0] = rows.length();
  return part;
}

kl_quantized slice(const kl_quantized& q, Range range) {
  kl_quantized part = q;
  if (q.format == KL_FORMAT_DENSE) {
    part.view = slice(q.view, range, {0, q.view.shape[1]});
    return part;
  }
  part.view.shape[0] = range.begin;
  const Weights before = weights_of(part);
  part.view.shape[0] = range.length();
  const Weights inside = weights_of(part);
  with_format(q.format, [&]<class Format>(Format) {
    for (int role = 0; role < kPartCount; ++role) {
      const PartLayout layout = Format::layout(inside, role);
      if (layout.shared || q.parts[role].bytes == 0) continue;
      part.parts[role] = {advance(q.parts[role].data, Format::layout(before, role).bytes),
                          static_cast<uint64_t>(layout.bytes)};
    }
  });
  return part;
}

kl_quantized slice_values(const kl_quantized& q, Range values) {
  const int64_t unit = std::max<int64_t>(values_per_index(q), 1);
  return slice(q, {values.begin / unit, values.end / unit});
}

int64_t cut_step(const kl_quantized& q) {
  const int64_t values = cut_step_in_values(q);
  return values / std::gcd(values, values_per_index(q));
}

int64_t cut_step_in_values(const kl_quantized& q) {
  int64_t values = 1;
  with_format(q.format, [&]<class Format>(Format) { values = Format::cut_step(weights_of(q)); });
  return std::max<int64_t>(values, 1);
}

std::string part_name(int role) {
  constexpr const char* kNames[kPartCount] = {"CODES",        "SCALES", "SCALE_SCALES", "SCALE_TABLE",
                                              "SCALE_OFFSET", "TABLE",  "ZEROS",        "COLUMN_ORDER"};
  return role < kPartCount ? formatted("parts[KL_PART_{}]", kNames[role]) : formatted("parts[{}]", role);
}

}  // namespace kernlet
