#include "core/runtime/operand.hpp"

#include <numeric>
#include <utility>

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

// The axes along which a tensor of rank 4 has different elements, from the smallest stride up.
std::vector<int> stored_axes(const kl_tensor& tensor) {
  std::vector<int> axes;
  for (int axis = KL_MAX_AXES - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1 || tensor.strides[axis] == 0) continue;
    const auto stride = [&](int other) { return tensor.strides[other]; };
    axes.insert(std::ranges::upper_bound(axes, tensor.strides[axis], {}, stride), axis);
  }
  return axes;
}

// Each axis continues the level before it if it can, and otherwise begins the next: the row, the rows, the repeats.
Region strided_region(const kl_tensor& tensor) {
  if (element_count(tensor) == 0) return {tensor.data};
  const int64_t size = element_bytes(tensor.dtype);
  std::vector<Region::Repeat> levels = {{size, 1}};
  for (const int axis : stored_axes(tensor)) {
    const Region::Repeat own{tensor.shape[axis], tensor.strides[axis] * size};
    if (own.pitch == levels.back().count * levels.back().pitch) {
      levels.back().count *= own.count;
      continue;
    }
    if (levels.size() == 1 && own.pitch < levels[0].count) levels.emplace_back();  // Rows may not overlap.
    levels.push_back(own);
  }
  levels.resize(KL_MAX_AXES + 1);
  return {tensor.data, levels[0].count, levels[1].count, levels[1].pitch, {levels[2], levels[3], levels[4]}};
}

}  // namespace

Operand::Operand(const TensorSlot& slot, const kl_tensor& tensor)
    : index(slot.index), name(slot.name), access(slot.access), value{} {
  value.view = tensor;
}

Operand::Operand(const QuantizedSlot& slot, const kl_quantized& quantized)
    : index(slot.index), name(slot.name), access(slot.access), value(quantized) {}

Region Operand::buffer(int part) const {
  return is_dense() ? region_of(value.view)
                    : Region{value.parts[part].data, static_cast<int64_t>(value.parts[part].bytes)};
}

Region region_of(const kl_tensor& tensor) {
  const int64_t size = element_bytes(tensor.dtype);
  if (tensor.rank < 2) return {tensor.data, tensor.shape[0] * size};
  if (tensor.rank == 2) return {tensor.data, tensor.shape[1] * size, tensor.shape[0], tensor.strides[0] * size};
  return strided_region(tensor);
}

std::string Operand::buffer_name(int part) const {
  return is_dense() ? name : formatted("{}.{}", name, part_name(part));
}

void Operand::move_buffer(int part, void* data) {
  address(part) = data;
  if (!is_dense()) return;
  kl_tensor& view = value.view;
  if (view.rank == 2) view.strides[0] = view.shape[1];
  if (view.rank != KL_MAX_AXES) return;
  int64_t stride = 1;
  for (const int axis : stored_axes(view)) view.strides[axis] = std::exchange(stride, stride * view.shape[axis]);
}

void for_each_buffer(const Operands& operands, const std::function<void(const Operand&, int part)>& visit) {
  for (const Operand& operand : operands) {
    for (int part = 0; part < operand.buffer_count(); ++part) {
      if (operand.is_dense() ? operand.buffer(part).bytes() > 0 : operand.value.parts[part].bytes > 0)
        visit(operand, part);
    }
  }
}

std::vector<const void*> pointers_to(const Operands& operands) {
  static constexpr kl_quantized kAbsent{};  // Its first bytes serve as an absent kl_tensor too.
  std::vector<const void*> pointers(std::ranges::max_element(operands, {}, &Operand::index)->index + 1, &kAbsent);
  for (const Operand& each : operands)
    pointers[each.index] = each.value.size == 0 ? static_cast<const void*>(&each.value.view) : &each.value;
  return pointers;
}

const Operand& operand_in(const Operands& operands, const TensorSlot& slot) {
  return *std::ranges::find(operands, slot.index, &Operand::index);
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
  PartLayout (*layout_of)(const Weights&, int role) = nullptr;
  if (!with_format(q.format, [&]<class Format>(Format) { layout_of = Format::layout; })) return part;
  for (int role = 0; role < kPartCount; ++role) {
    const PartLayout layout = layout_of(inside, role);
    if (layout.shared || q.parts[role].bytes == 0) continue;
    part.parts[role] = {advance(q.parts[role].data, layout_of(before, role).bytes),
                        static_cast<uint64_t>(layout.bytes)};
  }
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
