#include "core/check/selftest/guarded.hpp"

#include "core/check/compare.hpp"
#include "core/client/format_info.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr std::byte kPoison{0xFF};

void expect_poison(std::span<const std::byte> bytes, const char* where) {
  expect(std::ranges::count(bytes, kPoison) == std::ssize(bytes), "memory {} an operand was written", where);
}

}  // namespace

GuardedBytes::GuardedBytes(const Session& session, Place place, int64_t bytes, int64_t alignment)
    : session_(&session),
      before_(kGuardBytes + (place.misaligned ? alignment : 0)),
      bytes_(bytes),
      after_(place.exact ? 0 : kGuardBytes),
      host_(before_ + bytes_ + after_, kPoison),
      device_(allocate(session, place.on_host ? 0 : std::ssize(host_))) {
  if (!device_) return;
  session.copy(host_tensor(host_.data(), KL_U8, {std::ssize(host_)}), span(0, std::ssize(host_)));
  host_ = {};
}

kl_tensor GuardedBytes::span(int64_t first, int64_t bytes) const {
  if (device_) return session_->on_device(host_tensor(nullptr, KL_U8, {bytes}), advance(device_.get(), first));
  return host_tensor(host_.data() + first, KL_U8, {bytes});
}

kl_tensor GuardedBytes::locate(kl_tensor shape) const {
  const kl_tensor place = span(before_, bytes_);
  shape.data = place.data;
  shape.device = place.device;
  shape.device_id = place.device_id;
  return shape;
}

void GuardedBytes::write(std::span<const std::byte> bytes) const {
  session_->copy(host_tensor(bytes.data(), KL_U8, {std::ssize(bytes)}), span(before_, bytes_));
}

Bytes GuardedBytes::read() const {
  Bytes all(before_ + bytes_ + after_);
  session_->copy(span(0, std::ssize(all)), host_tensor(all.data(), KL_U8, {std::ssize(all)}));
  expect_poison(std::span(all).first(before_), "before");
  expect_poison(std::span(all).last(after_), "after");
  return {all.begin() + before_, all.end() - after_};
}

GuardedArray::GuardedArray(const Session& session, Place place, int32_t dtype, const Shape& shape, int64_t gap)
    : rows_(element_count(Shape(shape.begin(), shape.end() - 1))),
      row_bytes_(shape.back() * element_bytes(dtype)),
      pitch_(row_bytes_ + gap * element_bytes(dtype)),
      memory_(session, place, rows_ == 0 ? 0 : (rows_ - 1) * pitch_ + row_bytes_, element_bytes(dtype)),
      tensor_(memory_.locate(host_tensor(nullptr, dtype, shape))) {
  if (gap == 0) return;
  tensor_.strided = 1;
  tensor_.strides[shape.size() - 1] = 1;
  for (int64_t axis = std::ssize(shape) - 2, stride = shape.back() + gap; axis >= 0; stride *= shape[axis--])
    tensor_.strides[axis] = stride;
}

GuardedArray::GuardedArray(const Session& session, Place place, const HostArray& values, int64_t gap)
    : GuardedArray(session, place, values.dtype, values.shape, gap) {
  write(values);
}

void GuardedArray::write(const HostArray& values) const {
  Bytes spread = memory_.read();
  for (int64_t row = 0; row < rows_; ++row) {
    std::copy_n(values.bytes.begin() + row * row_bytes_, row_bytes_, spread.begin() + row * pitch_);
  }
  memory_.write(spread);
}

HostArray GuardedArray::read() const {
  const Bytes spread = memory_.read();
  HostArray values(tensor_.dtype, extents_of(tensor_));
  for (int64_t row = 0; row < rows_; ++row) {
    std::copy_n(spread.begin() + row * pitch_, row_bytes_, values.bytes.begin() + row * row_bytes_);
    if (row > 0) expect_poison(std::span(spread).first(row * pitch_).last(pitch_ - row_bytes_), "between the rows of");
  }
  return values;
}

GuardedQuantized::GuardedQuantized(const Session& session, Place place, const kl_quantized& description)
    : view_(description) {
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    kl_buffer& part = view_.parts[role];
    if (part.bytes == 0 && role != KL_PART_CODES) continue;
    parts_.emplace_back(role,
                        GuardedBytes(session, place, static_cast<int64_t>(part.bytes), part_alignment(view_, role)));
    view_.view = parts_.back().second.locate(view_.view);
    part.data = view_.view.data;
  }
}

GuardedQuantized::GuardedQuantized(const Session& session, Place place, const HostQuantized& values)
    : GuardedQuantized(session, place, values.description) {
  write(values);
}

void GuardedQuantized::write(const HostQuantized& values) const {
  for (const auto& [role, memory] : parts_) memory.write(values.parts[role]);
}

HostQuantized GuardedQuantized::read() const {
  HostQuantized values(view_);
  values.description.view.device = KL_CPU;
  for (const auto& [role, memory] : parts_) values.parts[role] = memory.read();
  return values;
}

}  // namespace kernlet::check
