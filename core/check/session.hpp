// A context with a stream, and memory on its device, all through the C API.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "core/client/quantized.hpp"

namespace kernlet::check {

class Session {
 public:
  // With `uses_plans`, the conformance cases make their calls from plans.
  explicit Session(kl::Context context, bool uses_plans = false);

  [[nodiscard]] const kl::Context& owner() const { return context_; }
  [[nodiscard]] kl_context* context() const { return context_.get(); }
  [[nodiscard]] void* stream() const { return stream_.get(); }
  [[nodiscard]] bool uses_plans() const { return uses_plans_; }
  [[nodiscard]] bool is_gpu() const { return device_ != KL_CPU; }
  [[nodiscard]] int32_t device() const { return device_; }
  [[nodiscard]] int32_t device_id() const { return device_id_; }

  // kl_describe's "context".
  [[nodiscard]] nlohmann::ordered_json description() const;
  // All of them if `operation` is empty.
  [[nodiscard]] std::vector<std::string> kernels(std::string_view operation) const;

  // Settings for a call on the session's stream. `kernel` must outlive them; empty lets the backend choose.
  [[nodiscard]] kl_call call(const std::string& kernel = "", uint32_t flags = 0) const;
  [[nodiscard]] kl_tensor on_device(kl_tensor tensor, void* data) const;
  void copy(const kl_tensor& from, const kl_tensor& to) const;
  void synchronize() const;

 private:
  kl::Context context_;
  bool uses_plans_;
  int32_t device_ = 0;
  int32_t device_id_ = 0;
  kl::Stream stream_;
  std::vector<std::pair<std::string, std::string>> kernels_;  // Name and operation, before any swap.
};

// On the session's device.
kl::Memory allocate(const Session& session, int64_t bytes);

// Unguarded operands on the device, for work that is too large to mirror on the host at every step.
struct DeviceArray {
  DeviceArray(const Session& session, int32_t dtype, const Shape& shape);
  DeviceArray(const Session& session, const HostArray& values);

  // Repeats the values to the end.
  void fill(const Session& session, const HostArray& values) const;
  // Elements [first, first + count) of the flattened array.
  [[nodiscard]] kl_tensor part(int64_t first, int64_t count) const;
  [[nodiscard]] HostArray download(const Session& session, int64_t first, int64_t count) const;

  kl::Memory memory;
  kl_tensor tensor;
};

struct DeviceQuantized {
  DeviceQuantized(const Session& session, const kl_tensor& view, const Encoding& encoding);

  void upload(const Session& session, const HostQuantized& values) const;
  [[nodiscard]] HostQuantized download(const Session& session) const;

  kl::Quantized memory;
  kl_quantized view;
};

}  // namespace kernlet::check
