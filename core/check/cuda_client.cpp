#include "core/check/cuda_client.hpp"

#include "core/base/error.hpp"
#include "core/base/system.hpp"

namespace kernlet::check {

template <class... Args>
int CudaClient::attempt(const char* name, Args... arguments) const noexcept {
  constexpr int kNotFound = 500;
  void* function = driver_ != nullptr ? system::symbol_in(driver_, name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Args...)>(function)(arguments...) : kNotFound;
}

template <class... Args>
void CudaClient::call(const char* name, Args... arguments) const {
  if (const int result = attempt(name, arguments...); result != 0) {
    fail(KL_DEVICE_ERROR, "the NVIDIA driver failed {} with error {}", name, result);
  }
}

CudaClient::Owned CudaClient::own(void* handle, const char* destroy) const {
  return {handle, [this, destroy](void* owned) { attempt(destroy, owned); }};
}

// The core has found and loaded the driver by now, so its name is enough.
CudaClient::CudaClient(int device_id) : driver_(system::open_library(system::kDriverLibrary)) {
  void* context = nullptr;
  call("cuInit", 0U);
  call("cuDeviceGet", &device_, device_id);
  call("cuDevicePrimaryCtxRetain", &context, device_);
  call("cuCtxPushCurrent_v2", context);
}

CudaClient::~CudaClient() {
  void* context = nullptr;
  attempt("cuCtxPopCurrent_v2", &context);
  attempt("cuDevicePrimaryCtxRelease_v2", device_);
}

std::function<void()> CudaClient::capture(void* stream, const std::function<void()>& queue) const {
  constexpr int kGlobalMode = 0;  // The strictest.
  void* graph = nullptr;
  call("cuStreamBeginCapture_v2", stream, kGlobalMode);
  try {
    queue();
  } catch (...) {
    if (attempt("cuStreamEndCapture", stream, &graph) == 0) attempt("cuGraphDestroy", graph);
    throw;
  }
  call("cuStreamEndCapture", stream, &graph);
  const Owned recorded = own(graph, "cuGraphDestroy");
  void* executable = nullptr;
  call("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);
  return [this, stream, owned = own(executable, "cuGraphExecDestroy")] { call("cuGraphLaunch", owned.get(), stream); };
}

double CudaClient::seconds(void* stream, const std::function<void()>& queue) const {
  const auto make_event = [&] {
    void* event = nullptr;
    call("cuEventCreate", &event, 0U);
    return own(event, "cuEventDestroy_v2");
  };
  const Owned start = make_event();
  const Owned stop = make_event();
  call("cuEventRecord", start.get(), stream);
  queue();
  call("cuEventRecord", stop.get(), stream);
  call("cuEventSynchronize", stop.get());
  float milliseconds = 0;
  call("cuEventElapsedTime", &milliseconds, start.get(), stop.get());
  return milliseconds * 1e-3;
}

}  // namespace kernlet::check
