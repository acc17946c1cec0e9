// Operands for conformance cases. They start out as NaN, between guard bytes that are NaN too.
#pragma once

#include "core/check/session.hpp"

namespace kernlet::check {

struct Place {
  bool on_host = false;     // On a GPU context, the runtime must stage it.
  bool misaligned = false;  // Aligned only to its elements.
  bool exact = false;       // Its allocation ends where it does, for a memory checker to watch.
};

class GuardedBytes {
 public:
  GuardedBytes(const Session& session, Place place, int64_t bytes, int64_t alignment);

  // `shape` with this memory and its device.
  [[nodiscard]] kl_tensor locate(kl_tensor shape) const;
  void write(std::span<const std::byte> bytes) const;
  // Throws if a guard has changed.
  [[nodiscard]] Bytes read() const;

 private:
  [[nodiscard]] kl_tensor span(int64_t first, int64_t bytes) const;

  const Session* session_;
  int64_t before_;
  int64_t bytes_;
  int64_t after_;
  Bytes host_;
  kl::Memory device_;
};

// `gap` puts that many guard elements after each row but the last.
class GuardedArray {
 public:
  GuardedArray(const Session& session, Place place, int32_t dtype, const Shape& shape, int64_t gap = 0);
  GuardedArray(const Session& session, Place place, const HostArray& values, int64_t gap = 0);

  [[nodiscard]] const kl_tensor* tensor() const { return &tensor_; }
  void write(const HostArray& values) const;
  [[nodiscard]] HostArray read() const;

 private:
  int64_t rows_;
  int64_t row_bytes_;
  int64_t pitch_;
  GuardedBytes memory_;
  kl_tensor tensor_;
};

class GuardedQuantized {
 public:
  GuardedQuantized(const Session& session, Place place, const kl_quantized& description);
  GuardedQuantized(const Session& session, Place place, const HostQuantized& values);

  [[nodiscard]] const kl_quantized* view() const { return &view_; }
  void write(const HostQuantized& values) const;
  [[nodiscard]] HostQuantized read() const;

 private:
  std::vector<std::pair<int, GuardedBytes>> parts_;
  kl_quantized view_;
};

}  // namespace kernlet::check
