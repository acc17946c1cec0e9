// A GPU, through the Driver API. It uses the primary context, as the CUDA runtime and PyTorch do, so their pointers
// and streams work here.
#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/device.hpp"
#include "loader/driver.hpp"

namespace kernlet {
namespace {

using cuda::Address;
using cuda::Handle;

constexpr int64_t kLargestPitch = INT32_MAX;

// A driver function for one GPU.
template <class... Args>
class Function {
 public:
  Function(const Gpu& gpu, const char* name)
      : gpu_(gpu),
        name_(name),
        function_(reinterpret_cast<cuda::Result (*)(Args...)>(Driver::get().symbol(name, cuda::kSymbolVersion))) {}

  void operator()(Args... arguments) const { check(attempt(arguments...)); }

  // For clean-up, which can do nothing about a failure.
  cuda::Result attempt(Args... arguments) const noexcept {
    return function_ != nullptr ? function_(arguments...) : cuda::kNotFound;
  }

  void check(cuda::Result result) const {
    if (result == cuda::kSuccess) return;
    if (function_ == nullptr) fail(KL_NO_BACKEND, "the NVIDIA driver lacks {}; update the driver", name_);
    const kl_status status = Driver::get().status_of(gpu_, result);
    Driver::get().throw_if_lost(gpu_);
    fail(status, "the NVIDIA driver failed {} with {}", name_, Driver::get().describe(result));
  }

 private:
  const Gpu& gpu_;
  const char* name_;
  cuda::Result (*function_)(Args...);
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const Gpu& gpu) : Device(KL_CUDA, gpu.id, gpu.name), gpu_(gpu) {
    Driver::get().throw_if_lost(gpu);
    retain_(&context_, gpu.handle);
  }

  ~CudaDevice() override {
    if (!Driver::get().is_forked_child()) release_context_.attempt(gpu_.handle);
  }

  [[nodiscard]] bool belongs_to_this_process() const override { return !Driver::get().is_forked_child(); }

  int enter() override {
    if (!belongs_to_this_process()) throw Error(KL_NO_BACKEND, Driver::get().problem());
    Driver::get().throw_if_lost(gpu_);
    push_(context_);
    // Otherwise our allocating or waiting would spoil a graph that another thread is capturing.
    int mode = cuda::kRelaxedCapture;
    exchange_capture_mode_.attempt(&mode);
    return mode;
  }
  void leave(int entered) noexcept override {
    Handle popped = nullptr;
    exchange_capture_mode_.attempt(&entered);
    pop_.attempt(&popped);
  }

  MemoryInfo memory_info() override {
    size_t free = 0;
    size_t total = 0;
    memory_info_(&free, &total);
    return {static_cast<int64_t>(free), static_cast<int64_t>(total)};
  }

  void* allocate(Memory kind, int64_t bytes, void* stream) override try {
    void* data = nullptr;
    switch (kind) {
      case Memory::kDevice: allocate_(&data, bytes); break;
      case Memory::kPinned: allocate_pinned_(&data, bytes, cuda::kPortablePinning); break;
      case Memory::kGraph:
        if (!gpu_.has_pools) fail(KL_UNSUPPORTED, "it cannot allocate inside a graph; pass call.scratch");
        allocate_queued_(&data, bytes, stream);
    }
    return data;
  } catch (const Error& error) {
    fail(error.status(), "cannot allocate {} bytes of {} memory for GPU {}: {}", bytes,
         kind == Memory::kPinned ? "pinned" : "device", id(), error.what());
  }

  void release(Memory kind, void* data, void* stream) noexcept override {
    switch (kind) {
      case Memory::kDevice: free_.attempt(data); break;
      case Memory::kPinned: free_pinned_.attempt(data); break;
      case Memory::kGraph: free_queued_.attempt(data, stream);
    }
  }

  Placement locate(const void* data) override {
    using namespace cuda::pointer_attribute;
    unsigned type = cuda::kUnknownMemory;
    unsigned managed = 0;
    int device_id = 0;
    uintptr_t start = 0;
    size_t bytes = 0;
    int attributes[] = {kMemoryType, kIsManaged, kDevice, kRangeStart, kRangeBytes};
    void* values[] = {&type, &managed, &device_id, &start, &bytes};
    pointer_attributes_(std::size(attributes), attributes, values, data);
    if (type == cuda::kUnknownMemory) return {};
    if (type == cuda::kHostMemory && managed == 0) return {.kind = Placement::Kind::kHost};
    return {managed != 0 ? Placement::Kind::kManaged : Placement::Kind::kDevice, device_id,
            bytes == 0 ? 0 : static_cast<int64_t>(start + bytes - reinterpret_cast<uintptr_t>(data))};
  }

  void* create_stream() override {
    Handle stream = nullptr;
    create_stream_(&stream, cuda::kNonBlockingStream);
    return stream;
  }
  void destroy_stream(void* stream) noexcept override { destroy_stream_.attempt(stream); }
  bool is_capturing(void* stream) override {
    int status = 0;
    is_capturing_(stream, &status);
    return status != 0;
  }
  void synchronize(void* stream) override { synchronize_(stream); }
  void drain(void* stream) noexcept override { synchronize_.attempt(stream); }

  void* create_event() override {
    Handle event = nullptr;
    create_event_(&event, cuda::kEventWithoutTiming);
    return event;
  }
  void destroy_event(void* event) noexcept override { destroy_event_.attempt(event); }
  void record(void* event, void* stream) override { record_(event, stream); }
  void queue_wait(void* stream, void* event) override { queue_wait_(stream, event, 0); }
  bool has_happened(void* event) override {
    const cuda::Result result = query_event_.attempt(event);
    if (result != cuda::kNotReady) query_event_.check(result);
    return result == cuda::kSuccess;
  }
  void wait(void* event) override { wait_(event); }
  void drain_event(void* event) noexcept override { wait_.attempt(event); }

  void copy(const Region& from, const Region& to, void* stream) override {
    if (from.bytes() == 0) return;
    if (from.is_packed() && to.is_packed()) {
      copy_(to.data, from.data, from.bytes(), stream);
    } else if (from.pitch <= kLargestPitch && to.pitch <= kLargestPitch) {
      const cuda::Copy2d request{.from = {.device = from.data, .pitch = static_cast<size_t>(from.pitch)},
                                 .to = {.device = to.data, .pitch = static_cast<size_t>(to.pitch)},
                                 .row_bytes = static_cast<size_t>(from.row_bytes),
                                 .rows = static_cast<size_t>(from.rows)};
      copy_rows_(&request, stream);
    } else {
      for (int64_t row = 0; row < from.rows; ++row) {
        copy_(advance(to.data, row * to.pitch), advance(from.data, row * from.pitch), from.row_bytes, stream);
      }
    }
  }
  void zero(void* data, int64_t bytes, void* stream) override { fill_(data, 0, bytes, stream); }

 private:
  const Gpu& gpu_;
  Handle context_ = nullptr;

  Function<Handle*, int> retain_{gpu_, "cuDevicePrimaryCtxRetain"};
  Function<int> release_context_{gpu_, "cuDevicePrimaryCtxRelease"};
  Function<Handle> push_{gpu_, "cuCtxPushCurrent"};
  Function<Handle*> pop_{gpu_, "cuCtxPopCurrent"};
  Function<Address*, size_t> allocate_{gpu_, "cuMemAlloc"};
  Function<Address> free_{gpu_, "cuMemFree"};
  Function<void**, size_t, unsigned> allocate_pinned_{gpu_, "cuMemHostAlloc"};
  Function<void*> free_pinned_{gpu_, "cuMemFreeHost"};
  Function<size_t*, size_t*> memory_info_{gpu_, "cuMemGetInfo"};
  Function<Address*, size_t, Handle> allocate_queued_{gpu_, "cuMemAllocAsync"};
  Function<Address, Handle> free_queued_{gpu_, "cuMemFreeAsync"};
  Function<unsigned, int*, void**, const void*> pointer_attributes_{gpu_, "cuPointerGetAttributes"};
  Function<Handle*, unsigned> create_stream_{gpu_, "cuStreamCreate"};
  Function<Handle> destroy_stream_{gpu_, "cuStreamDestroy"};
  Function<Handle, int*> is_capturing_{gpu_, "cuStreamIsCapturing"};
  Function<Handle> synchronize_{gpu_, "cuStreamSynchronize"};
  Function<Address, Address, size_t, Handle> copy_{gpu_, "cuMemcpyAsync"};
  Function<const cuda::Copy2d*, Handle> copy_rows_{gpu_, "cuMemcpy2DAsync"};
  Function<Address, unsigned char, size_t, Handle> fill_{gpu_, "cuMemsetD8Async"};
  Function<int*> exchange_capture_mode_{gpu_, "cuThreadExchangeStreamCaptureMode"};
  Function<Handle*, unsigned> create_event_{gpu_, "cuEventCreate"};
  Function<Handle> destroy_event_{gpu_, "cuEventDestroy"};
  Function<Handle, Handle> record_{gpu_, "cuEventRecord"};
  Function<Handle, Handle, unsigned> queue_wait_{gpu_, "cuStreamWaitEvent"};
  Function<Handle> query_event_{gpu_, "cuEventQuery"};
  Function<Handle> wait_{gpu_, "cuEventSynchronize"};
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(const Gpu& gpu) { return std::make_unique<CudaDevice>(gpu); }

}  // namespace kernlet
