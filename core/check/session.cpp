#include "core/check/session.hpp"

#include <nlohmann/json.hpp>

namespace kernlet::check {

Session::Session(kl::Context context, bool uses_plans)
    : context_(std::move(context)), uses_plans_(uses_plans), stream_(kl::make_stream(context_)) {
  kl::check(kl_context_device(context_.get(), &device_, &device_id_));
  const auto all = description();
  for (const auto& kernel : all["kernels"]) kernels_.emplace_back(kernel["name"], kernel["operation"]);
}

nlohmann::ordered_json Session::description() const {
  return nlohmann::ordered_json::parse(describe(context(), "context"));
}

std::vector<std::string> Session::kernels(std::string_view operation) const {
  std::vector<std::string> names;
  for (const auto& [name, serves] : kernels_) {
    if (operation.empty() || serves == operation) names.push_back(name);
  }
  return names;
}

kl_call Session::call(const std::string& kernel, uint32_t flags) const {
  auto call = sized<kl_call>();
  call.flags = flags;
  call.stream = stream();
  call.kernel = kernel.empty() ? nullptr : kernel.c_str();
  return call;
}

kl_tensor Session::on_device(kl_tensor tensor, void* data) const {
  tensor.data = data;
  tensor.device = device_;
  tensor.device_id = device_id_;
  return tensor;
}

void Session::copy(const kl_tensor& from, const kl_tensor& to) const {
  const kl_call settings = call();
  kl::check(kl_copy(context(), &from, &to, &settings));
}

void Session::synchronize() const { kl::check(kl_synchronize(context(), stream())); }

kl::Memory allocate(const Session& session, int64_t bytes) {
  return kl::allocate(session.owner(), session.device(), bytes);
}

DeviceArray::DeviceArray(const Session& session, int32_t dtype, const Shape& shape)
    : memory(allocate(session, packed_bytes(dtype, shape))),
      tensor(session.on_device(host_tensor(nullptr, dtype, shape), memory.get())) {}

DeviceArray::DeviceArray(const Session& session, const HostArray& values)
    : DeviceArray(session, values.dtype, values.shape) {
  const kl_tensor bytes = host_tensor(values.bytes.data(), KL_U8, {std::ssize(values.bytes)});
  session.copy(bytes, session.on_device(bytes, tensor.data));
}

void DeviceArray::fill(const Session& session, const HostArray& values) const {
  const int64_t count = element_count(tensor);
  int64_t filled = std::min(values.count(), count);
  session.copy(host_tensor(values.bytes.data(), values.dtype, {filled}), part(0, filled));
  for (; filled < count; filled *= 2) {
    const int64_t more = std::min(filled, count - filled);
    session.copy(part(0, more), part(filled, more));
  }
}

kl_tensor DeviceArray::part(int64_t first, int64_t count) const {
  return {advance(tensor.data, first * element_bytes(tensor.dtype)),
          tensor.device,
          tensor.device_id,
          tensor.dtype,
          1,
          0,
          {count},
          {}};
}

HostArray DeviceArray::download(const Session& session, int64_t first, int64_t count) const {
  HostArray values(tensor.dtype, {count});
  session.copy(part(first, count), values.tensor());
  return values;
}

DeviceQuantized::DeviceQuantized(const Session& session, const kl_tensor& view, const Encoding& encoding)
    : memory(session.owner(), quantized_choices(session.on_device(view, nullptr), encoding), encoding.format.c_str()),
      view(*memory.get()) {}

void DeviceQuantized::upload(const Session& session, const HostQuantized& values) const {
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    const kl_tensor from = host_tensor(values.parts[role].data(), KL_U8, {std::ssize(values.parts[role])});
    session.copy(from, session.on_device(from, view.parts[role].data));
  }
}

HostQuantized DeviceQuantized::download(const Session& session) const {
  HostQuantized copy(view);
  copy.description.view.device = KL_CPU;
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    const kl_tensor to = host_tensor(copy.parts[role].data(), KL_U8, {std::ssize(copy.parts[role])});
    session.copy(session.on_device(to, view.parts[role].data), to);
  }
  return copy;
}

}  // namespace kernlet::check
