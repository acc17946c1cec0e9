#include "loader/driver.hpp"

#include "core/base/error.hpp"
#include "core/base/fork.hpp"
#include "core/base/system.hpp"

namespace kernlet {
namespace {

constexpr uint32_t kNotStarted = UINT32_MAX;
std::atomic<uint32_t> started_at = kNotStarted;  // The fork depth of the process that started the driver.

#ifdef _WIN32
constexpr const char* kFolders[] = {""};
#else
constexpr const char* kFolders[] = {"", "/usr/lib/wsl/lib/", "/usr/lib/aarch64-linux-gnu/nvidia/",
                                    "/usr/local/nvidia/lib64/"};
#endif

constexpr const char* kForked =
    "CUDA was started before this process was forked, and a forked child cannot use it; start the child with exec "
    "or spawn, or fork before the first use of a GPU";

std::string explain_start_failure(cuda::Result result, const std::string& path, const std::string& description) {
  switch (result) {
    case cuda::kStubLibrary:
      return formatted(
          "{} is the CUDA toolkit's stub, not a driver; take its folder out of LD_LIBRARY_PATH and the linker's "
          "configuration, and install the NVIDIA driver",
          path);
    case cuda::kNoDevice:
      return "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES and nvidia-smi, and give a container the GPU "
             "(docker run --gpus all)";
    case cuda::kNotInitialized: return formatted("the NVIDIA driver failed to start; most often {}", kForked);
    case cuda::kDriverMismatch:
      return formatted(
          "{} does not match the NVIDIA kernel module; reboot after a driver update, or reinstall the driver", path);
    case cuda::kCompatibilityNotSupported:
      return formatted(
          "{} is a forward-compatibility driver that this GPU does not support; remove the cuda-compat "
          "package, or take its folder off the library path",
          path);
    default:
      return formatted(
          "the NVIDIA driver {} failed to start with {}; check that nvidia-smi works, or reinstall the driver", path,
          description);
  }
}

}  // namespace

const Driver& Driver::get() {
  // Never destroyed, so nothing calls the driver at exit. It starts too slowly to hold off forks, as made_once would.
  static constinit std::atomic<const Driver*> driver = nullptr;
  if (driver.load(std::memory_order_acquire) == nullptr) {
    const std::lock_guard lock(made_once([] { return new PerProcess<std::mutex>; }).get());
    if (driver == nullptr) driver = new Driver;
  }
  return *driver.load(std::memory_order_acquire);
}

Driver::Driver() {
  try {
    if (is_forked_child()) throw Error(KL_NO_BACKEND, kForked);  // Another thread was starting it at the fork.
    open_library();
    start();
    list_gpus();
    lost_ = std::vector<std::atomic<cuda::Result>>(gpus_.size());
  } catch (const Error& error) {
    problem_ = error.what();
    gpus_.clear();
  }
}

// The probe calls plain exports, which even drivers too old for any plugin have.
template <class... Args>
cuda::Result Driver::call_export(const char* name, Args... arguments) const {
  void* function = system::symbol_in(library_, name);
  if (function == nullptr) {
    fail(KL_NO_BACKEND, "{} lacks {}, so it is not a usable NVIDIA driver; reinstall the driver", path_, name);
  }
  return reinterpret_cast<cuda::Result (*)(Args...)>(function)(arguments...);
}

void Driver::open_library() {
  std::string first_error;
  for (const char* folder : kFolders) {
    library_ = system::open_library(std::string(folder) + system::kDriverLibrary);
    if (library_ != nullptr) {
      path_ = system::file_of(library_);
      return;
    }
    if (first_error.empty()) first_error = system::library_error();
  }
  has_no_gpu_ = true;
  fail(KL_NO_BACKEND, "no NVIDIA driver was found ({}); to use a GPU, install the NVIDIA driver", first_error);
}

void Driver::start() {
  if (call_export("cuDriverGetVersion", &version_) != cuda::kSuccess) version_ = 0;
  started_at = fork_depth();
  const cuda::Result result = call_export("cuInit", 0U);
  if (result != cuda::kSuccess) {
    started_at = kNotStarted;
    has_no_gpu_ = result == cuda::kNoDevice;
    throw Error(KL_NO_BACKEND, explain_start_failure(result, path_, describe(result)));
  }
}

void Driver::list_gpus() {
  const auto ask = [&](const char* name, auto... arguments) {
    const cuda::Result result = call_export(name, arguments...);
    if (result != cuda::kSuccess) {
      fail(KL_NO_BACKEND, "the NVIDIA driver failed {} with {}; check that nvidia-smi works", name, describe(result));
    }
  };
  int count = 0;
  ask("cuDeviceGetCount", &count);
  has_no_gpu_ = count <= 0;
  if (has_no_gpu_) throw Error(KL_NO_BACKEND, explain_start_failure(cuda::kNoDevice, path_, ""));
  for (int id = 0; id < count; ++id) {
    Gpu gpu;
    gpu.id = id;
    ask("cuDeviceGet", &gpu.handle, id);
    char name[256] = {};
    ask("cuDeviceGetName", &name[0], static_cast<int>(sizeof(name) - 1), gpu.handle);
    gpu.name = name;
    const auto attribute = [&](int which) {
      int value = 0;
      ask("cuDeviceGetAttribute", &value, which, gpu.handle);
      return value;
    };
    gpu.major = attribute(cuda::device_attribute::kMajor);
    gpu.minor = attribute(cuda::device_attribute::kMinor);
    gpu.integrated = attribute(cuda::device_attribute::kIntegrated) != 0;
    if (version_ >= cuda::kSymbolVersion) {  // Older drivers may not know these, and no plugin runs on them.
      gpu.multiprocessors = attribute(cuda::device_attribute::kMultiprocessors);
      // Before Volta there is nothing to opt in to.
      gpu.shared_bytes = std::max(attribute(cuda::device_attribute::kSharedBytesOptIn), 48 * 1024);
      gpu.has_pools = attribute(cuda::device_attribute::kHasPools) != 0;
    }
    gpus_.push_back(gpu);
  }
}

bool Driver::is_forked_child() const { return started_at < fork_depth(); }

std::string Driver::problem() const { return is_forked_child() ? kForked : problem_; }

kl_status Driver::status_of(const Gpu& gpu, cuda::Result result) const {
  if (!cuda::is_sticky(result)) return result == cuda::kOutOfMemory ? KL_NO_MEMORY : KL_DEVICE_ERROR;
  cuda::Result none = cuda::kSuccess;
  lost_[gpu.id].compare_exchange_strong(none, result);
  return KL_DEVICE_LOST;
}

void Driver::throw_if_lost(const Gpu& gpu) const {
  const cuda::Result result = lost_[gpu.id].load();
  if (result == cuda::kSuccess) return;
  fail(KL_DEVICE_LOST,
       "work on GPU {} ended with {}, perhaps in another library's kernel, and CUDA cannot go on there; restart the "
       "process to use that GPU, or go on with a CPU context",
       gpu.id, describe(result));
}

void* Driver::symbol(const char* name, int cuda_version) const {
  using Lookup = cuda::Result (*)(const char*, void**, int, uint64_t, int*);
  const auto lookup = reinterpret_cast<Lookup>(system::symbol_in(library_, "cuGetProcAddress_v2"));
  void* function = nullptr;  // A missing symbol is success with a null pointer.
  int found = 0;
  return lookup != nullptr && lookup(name, &function, cuda_version, 0, &found) == cuda::kSuccess ? function : nullptr;
}

std::string Driver::describe(cuda::Result result) const {
  const auto get_name =
      reinterpret_cast<cuda::Result (*)(cuda::Result, const char**)>(system::symbol_in(library_, "cuGetErrorName"));
  const char* name = nullptr;
  if (get_name == nullptr || get_name(result, &name) != cuda::kSuccess || name == nullptr) name = "an error";
  return formatted("{} ({})", name, result);
}

std::string cuda_version_text(int version) { return formatted("{}.{}", version / 1000, version % 1000 / 10); }

}  // namespace kernlet
