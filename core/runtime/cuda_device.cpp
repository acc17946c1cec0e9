// A GPU, through the Driver API. It uses the primary context, as the CUDA runtime and PyTorch do, so their pointers
// and streams work here.
#include <mutex>

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/device.hpp"
#include "loader/driver.hpp"

namespace kernlet {
namespace {

using cuda::Address;
using cuda::Handle;

constexpr uint64_t kPoolBytesKept = 64 << 20;  // Across synchronizations, so that steady use does not allocate.
constexpr int64_t kLargestPitch = INT32_MAX;

// A driver function. Calling it throws on failure.
template <class... Args>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name),
        function_(reinterpret_cast<cuda::Result (*)(Args...)>(Driver::get().symbol(name, cuda::kSymbolVersion))) {
    if (function_ == nullptr) fail(KL_NO_BACKEND, "the NVIDIA driver lacks {}; update the driver", name);
  }

  void operator()(Args... arguments) const {
    const cuda::Result result = function_(arguments...);
    if (result == cuda::kSuccess) return;
    fail(result == cuda::kOutOfMemory ? KL_NO_MEMORY : KL_DEVICE_ERROR, "the NVIDIA driver failed {} with {}", name_,
         Driver::get().describe(result));
  }

  // For clean-up, which can do nothing about a failure.
  void attempt(Args... arguments) const noexcept { function_(arguments...); }

 private:
  const char* name_;
  cuda::Result (*function_)(Args...);
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const Gpu& gpu) : Device(KL_CUDA, gpu.id, gpu.name), gpu_(gpu) { retain_(&context_, gpu.handle); }

  ~CudaDevice() override {
    if (Driver::get().is_forked_child()) return;
    if (pool_ != nullptr) destroy_pool_.attempt(pool_);
    release_context_.attempt(gpu_.handle);
  }

  void enter() override {
    if (Driver::get().is_forked_child()) throw Error(KL_NO_BACKEND, Driver::get().problem());
    push_(context_);
  }
  void leave() noexcept override {
    Handle popped = nullptr;
    pop_.attempt(&popped);
  }

  void* allocate(Memory kind, int64_t bytes, void* stream) override try {
    void* data = nullptr;
    if (kind == Memory::kPinned) {
      allocate_pinned_(&data, bytes, cuda::kPortablePinning);
    } else if (kind == Memory::kQueued && gpu_.has_pools) {
      allocate_queued_(&data, bytes, pool(), stream);
    } else {
      allocate_(&data, bytes);
    }
    return data;
  } catch (const Error& error) {
    fail(error.status(), "cannot allocate {} bytes of {} memory for GPU {}: {}", bytes,
         kind == Memory::kPinned ? "pinned" : "device", id(), error.what());
  }

  void release(Memory kind, void* data, void* stream) noexcept override {
    if (kind == Memory::kPinned) {
      free_pinned_.attempt(data);
    } else if (kind == Memory::kQueued && gpu_.has_pools) {
      free_queued_.attempt(data, stream);
    } else {
      if (kind == Memory::kQueued) synchronize_.attempt(stream);
      free_.attempt(data);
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

  void copy(const Region& from, const Region& to, void* stream) override {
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
  // A pool of our own, since the default one's settings belong to the program.
  Handle pool() {
    const std::lock_guard lock(pool_mutex_);
    if (pool_ == nullptr) {
      const cuda::PoolProperties properties{.device_id = id()};
      uint64_t kept = kPoolBytesKept;
      create_pool_(&pool_, &properties);
      set_pool_attribute_(pool_, cuda::kPoolReleaseThreshold, &kept);
    }
    return pool_;
  }

  Function<Handle*, int> retain_{"cuDevicePrimaryCtxRetain"};
  Function<int> release_context_{"cuDevicePrimaryCtxRelease"};
  Function<Handle> push_{"cuCtxPushCurrent"};
  Function<Handle*> pop_{"cuCtxPopCurrent"};
  Function<Address*, size_t> allocate_{"cuMemAlloc"};
  Function<Address> free_{"cuMemFree"};
  Function<void**, size_t, unsigned> allocate_pinned_{"cuMemHostAlloc"};
  Function<void*> free_pinned_{"cuMemFreeHost"};
  Function<Handle*, const cuda::PoolProperties*> create_pool_{"cuMemPoolCreate"};
  Function<Handle, int, void*> set_pool_attribute_{"cuMemPoolSetAttribute"};
  Function<Handle> destroy_pool_{"cuMemPoolDestroy"};
  Function<Address*, size_t, Handle, Handle> allocate_queued_{"cuMemAllocFromPoolAsync"};
  Function<Address, Handle> free_queued_{"cuMemFreeAsync"};
  Function<unsigned, int*, void**, const void*> pointer_attributes_{"cuPointerGetAttributes"};
  Function<Handle*, unsigned> create_stream_{"cuStreamCreate"};
  Function<Handle> destroy_stream_{"cuStreamDestroy"};
  Function<Handle, int*> is_capturing_{"cuStreamIsCapturing"};
  Function<Handle> synchronize_{"cuStreamSynchronize"};
  Function<Address, Address, size_t, Handle> copy_{"cuMemcpyAsync"};
  Function<const cuda::Copy2d*, Handle> copy_rows_{"cuMemcpy2DAsync"};
  Function<Address, unsigned char, size_t, Handle> fill_{"cuMemsetD8Async"};

  Gpu gpu_;
  Handle context_ = nullptr;
  std::mutex pool_mutex_;
  Handle pool_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(const Gpu& gpu) { return std::make_unique<CudaDevice>(gpu); }

}  // namespace kernlet
