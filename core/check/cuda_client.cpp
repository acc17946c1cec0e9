#include "core/check/cuda_client.hpp"

#include "core/base/error.hpp"
#include "core/driver/library.hpp"

namespace kernlet::check {

template <class Function, class... Args>
void CudaClient::call(const Function& function, Args... arguments) const {
  if (const cuda::Result result = function(arguments...); result != cuda::kSuccess) {
    fail(KL_DEVICE_ERROR, "the NVIDIA driver failed {} with {}", function.name, cuda_.describe(result));
  }
}

CudaClient::CudaClient(int device_id) : cuda_(cuda::Library::open().functions()) {
  cuda::Handle context = nullptr;
  call(cuda_.cuInit, 0U);
  call(cuda_.cuDeviceGet, &device_, device_id);
  call(cuda_.cuDevicePrimaryCtxRetain, &context, device_);
  call(cuda_.cuCtxPushCurrent, context);
}

CudaClient::~CudaClient() {
  cuda::Handle context = nullptr;
  cuda_.cuCtxPopCurrent(&context);
  cuda_.cuDevicePrimaryCtxRelease(device_);
}

std::function<void()> CudaClient::capture(void* stream, const std::function<void()>& queue) const {
  cuda::Handle graph = nullptr;
  call(cuda_.cuStreamBeginCapture, stream, cuda::kGlobalCapture);  // The strictest mode.
  try {
    queue();
  } catch (...) {
    if (cuda_.cuStreamEndCapture(stream, &graph) == cuda::kSuccess) cuda_.cuGraphDestroy(graph);
    throw;
  }
  call(cuda_.cuStreamEndCapture, stream, &graph);
  const Owned recorded(graph, cuda_.cuGraphDestroy);
  cuda::Handle executable = nullptr;
  call(cuda_.cuGraphInstantiateWithFlags, &executable, graph, 0ULL);
  return [this, stream, owned = Owned(executable, cuda_.cuGraphExecDestroy)] {
    call(cuda_.cuGraphLaunch, owned.get(), stream);
  };
}

double CudaClient::seconds(void* stream, const std::function<void()>& queue) const {
  const auto make_event = [&] {
    cuda::Handle event = nullptr;
    call(cuda_.cuEventCreate, &event, cuda::kEventWithTiming);
    return Owned(event, cuda_.cuEventDestroy);
  };
  const Owned start = make_event();
  const Owned stop = make_event();
  call(cuda_.cuEventRecord, start.get(), stream);
  queue();
  call(cuda_.cuEventRecord, stop.get(), stream);
  call(cuda_.cuEventSynchronize, stop.get());
  float milliseconds = 0;
  call(cuda_.cuEventElapsedTime, &milliseconds, start.get(), stop.get());
  return milliseconds * 1e-3;
}

}  // namespace kernlet::check
