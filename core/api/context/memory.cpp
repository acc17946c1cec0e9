#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"

using namespace kernlet;

kl_status kl_allocate(kl_context* context, int32_t device, uint64_t bytes, void** data) {
  return guarded(__func__, [&] {
    required("data", data) = nullptr;
    const int32_t own = context_of(context).device().type();
    if (device != 0 && device != KL_CPU && device != own) {
      fail(KL_INVALID, "device is {}; expected KL_CPU{}", device, own == KL_CPU ? " on a CPU context" : " or KL_CUDA");
    }
    if (bytes > kLargestSize) fail(KL_NO_MEMORY, "bytes is {}, which no device holds", bytes);
    if (bytes == 0) return;
    *data =
        context_of(context).allocate(device == own ? Memory::kDevice : Memory::kPinned, static_cast<int64_t>(bytes));
  });
}

kl_status kl_free(kl_context* context, void* data) {
  return guarded(__func__, [&] {
    Context& owner = context_of(context);
    if (data != nullptr) owner.release(data);
  });
}

kl_status kl_memory_query(kl_context* context, kl_memory_info* info) {
  return guarded(__func__, [&] {
    Context& owner = context_of(context);
    const uint32_t size = read_struct("info", &required("info", info)).size;
    const DeviceScope scope(owner.device());
    const MemoryPool::Usage usage = owner.pool().usage();
    const MemoryInfo device = owner.device().memory_info();
    const auto bytes = [](int64_t value) { return static_cast<uint64_t>(value); };
    const kl_memory_info known{info->size,
                               0,
                               bytes(owner.pool().limit().value_or(0)),
                               bytes(usage.current),
                               bytes(usage.peak),
                               bytes(owner.lanes().pinned_bytes()),
                               bytes(device.free),
                               bytes(device.total)};
    std::memcpy(info, &known, std::min(size, known.size));
  });
}

kl_status kl_memory_trim(kl_context* context) {
  return guarded(__func__, [&] {
    Context& owner = context_of(context);
    const DeviceScope scope(owner.device());
    owner.pool().trim();
    owner.lanes().trim();
  });
}

kl_status kl_copy(kl_context* context, const kl_tensor* from, const kl_tensor* to, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) {
    const kl_tensor source = read_tensor("from", from);
    const kl_tensor target = read_tensor("to", to);
    if (target.dtype != source.dtype) {
      fail(KL_INVALID, "to.dtype is {}; expected {}, the type of from", dtype_name(target.dtype),
           dtype_name(source.dtype));
    }
    require_same_shape("to", target, "from", source);
    const Operands operands = {{"from", Access::kRead, as_matrix("from", source)},
                               {"to", Access::kWrite, as_matrix("to", target)}};
    current.begin(operands, {});
    current.copy(operands[0].buffer(0), operands[1].buffer(0));
  });
}

kl_status kl_stream_create(kl_context* context, void** stream) {
  return guarded(__func__, [&] {
    required("stream", stream) = nullptr;
    *stream = context_of(context).create_stream();
  });
}

kl_status kl_stream_destroy(kl_context* context, void* stream) {
  return guarded(__func__, [&] {
    Context& owner = context_of(context);
    if (stream != nullptr) owner.destroy_stream(stream);
  });
}

kl_status kl_synchronize(kl_context* context, void* stream) {
  return guarded(__func__, [&] { context_of(context).synchronize(stream); });
}
