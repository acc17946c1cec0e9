#include "core/runtime/context.hpp"

#include "core/base/error.hpp"
#include "core/base/json.hpp"
#include "core/base/log.hpp"
#include "core/runtime/declarations.hpp"
#include "loader/driver.hpp"

namespace kernlet {

namespace {

std::optional<int64_t> limit_in_bytes(const MemoryLimit& limit, Device& device) {
  if (limit.fraction == 0) return limit.bytes > 0 ? std::optional(limit.bytes) : std::nullopt;
  return static_cast<int64_t>(limit.fraction * static_cast<double>(device.memory_info().total));
}

std::string describe_kernels(const Backend& backend) {
  std::vector<std::string> kernels;
  for (const kl_kernel_info& kernel : backend.kernels()) {
    kernels.push_back(
        json_object({{"name", json_string(kernel.name)},
                     {"operation", json_string(kernel.operation != nullptr ? kernel.operation : "prepare")},
                     {"function", json_string(kernel.function)},
                     {"tile", json_string_or_null(kernel.tile)}}));
  }
  return json_array(kernels);
}

std::string describe_hardware(const Backend& backend) {
  const Gpu* gpu = backend.gpu();
  if (gpu == nullptr) return "null";
  return json_object({{"compute_capability", json_string(formatted("{}.{}", gpu->major, gpu->minor))},
                      {"multiprocessors", std::to_string(backend.host().multiprocessors)},
                      {"clock_mhz", std::to_string(gpu->clock_mhz)},
                      {"memory_gb_per_s", std::to_string(gpu->memory_gb_per_s)},
                      {"l2_bytes", std::to_string(gpu->l2_bytes)},
                      {"has_watchdog", gpu->has_watchdog ? "true" : "false"}});
}

}  // namespace

Context::Held::Held(Device& device, const Settings& settings, const Providers::OpenBase& open_base)
    : pool([&device, limit = limit_in_bytes(settings.memory_limit, device)] {
        return std::make_unique<MemoryPool>(device, limit);
      }),
      lanes([&device, threads = cpu::configure(settings).threads] { return std::make_unique<Lanes>(device, threads); }),
      report(kernlet::allocate(device, Memory::kDevice, sizeof(kl_report))),
      providers(settings, open_base) {
  const Stream stream = make_stream(device);  // The default stream would wait for the program's own work.
  device.zero(report.get(), sizeof(kl_report), stream.get());
  device.synchronize(stream.get());
}

Context::Context(Settings settings, std::unique_ptr<Device> device, const Providers::OpenBase& open_base)
    : settings_(std::move(settings)), device_(std::move(device)) {
  const DeviceScope scope(*device_);
  held_ = std::make_unique<Held>(*device_, settings_, open_base);
}

Context::~Context() {
  if (!device_->belongs_to_this_process()) {
    std::ignore = held_.release();
    return;
  }
  // A device that has failed cannot be entered. What it holds is released all the same, as far as the driver lets it.
  std::optional<DeviceScope> scope;
  try {
    scope.emplace(*device_);
  } catch (const std::exception& error) {
    log(KL_LOG_INFO, error.what());
  }
  held_.reset();
}

const Provider& Context::addon(std::string_view name) {
  if (const Provider* open = held_->providers.find(name)) return *open;
  const DeviceScope scope(*device_);
  return held_->providers.open(name);
}

void Context::swap_plugin(const char* plugin) {
  const DeviceScope scope(*device_);
  held_->providers.swap_plugin(plugin);
}

void Context::warm() {
  const DeviceScope scope(*device_);
  for (const Provider* each = &base(); each != nullptr; each = each->next())
    each->backend().load(Backend::kEveryKernel);
}

void* Context::allocate(Memory kind, int64_t bytes) {
  const DeviceScope scope(*device_);
  Allocation allocation = kernlet::allocate(*device_, kind, bytes);
  void* data = allocation.get();
  const auto lock = hold_off_forks();
  held_->allocations.emplace(data, std::move(allocation));
  return data;
}

void Context::release(void* data) {
  const DeviceScope scope(*device_);
  auto lock = hold_off_forks();
  const auto entry = held_->allocations.extract(data);
  lock.unlock();  // Freeing may wait for the device.
  if (entry.empty()) fail(KL_INVALID, "data is {}, which this context did not allocate, or has freed already", data);
}

void* Context::create_stream() {
  const DeviceScope scope(*device_);
  Stream stream = make_stream(*device_);
  void* handle = stream.get();
  const auto lock = hold_off_forks();
  if (stream) held_->streams.emplace(handle, std::move(stream));
  return handle;
}

void Context::destroy_stream(void* stream) {
  const DeviceScope scope(*device_);
  const auto lock = hold_off_forks();
  if (held_->streams.erase(stream) == 0) {
    fail(KL_INVALID, "stream is {}, which this context did not create, or has destroyed already", stream);
  }
}

void Context::synchronize(void* stream) {
  const DeviceScope scope(*device_);
  if (device_->is_capturing(stream)) {
    fail(KL_INVALID, "stream is being captured into a graph, so it cannot be waited for");
  }
  kl_report seen{};
  device_->copy({report(), sizeof(seen)}, {&seen, sizeof(seen)}, stream);
  device_->synchronize(stream);
  if (seen.status == KL_OK) return;
  device_->zero(report(), sizeof(seen), stream);
  device_->synchronize(stream);
  throw_if_reported(seen);
}

void Context::take_report(kl_report& report, void* stream) {
  constexpr kl_status kTaken = -1;  // Kernels that are still running leave any status but 0 alone.
  const DeviceScope scope(*device_);
  if (device_->locate(&report).kind != Placement::Kind::kHost) {
    fail(KL_INVALID, "report is not in pinned host memory, which kl_allocate gives for KL_CPU");
  }
  const std::atomic_ref status(report.status);
  if (status.load(std::memory_order_acquire) <= KL_OK) return;
  if (device_->is_capturing(stream)) return;  // The graph would clear it at every replay.
  const kl_report seen = report;
  status.store(kTaken);
  device_->zero(&report, sizeof(report), stream);
  throw_if_reported(seen);
}

std::string Context::describe() const {
  std::vector<std::string> addons;
  for (const Provider* addon = base().next(); addon != nullptr; addon = addon->next()) {
    const Backend& own = addon->backend();
    addons.push_back(json_object({{"name", json_string(addon->name())},
                                  {"backend", json_string(own.name())},
                                  {"build", json_string_or_null(own.build())},
                                  {"plugin_path", json_string_or_null(own.path())},
                                  {"kernels", describe_kernels(own)}}));
  }
  const Backend& current = base().backend();
  return json_object({{"device", json_string(device_->type() == KL_CPU ? "cpu" : formatted("cuda:{}", device_->id()))},
                      {"name", json_string(device_->name())},
                      {"backend", json_string(current.name())},
                      {"build", json_string_or_null(current.build())},
                      {"plugin_path", json_string_or_null(current.path())},
                      {"tuning_path", json_string_or_null(current.tuning_path())},
                      {"gpu", describe_hardware(current)},
                      {"kernels", describe_kernels(current)},
                      {"addons", json_array(addons)}});
}

void throw_if_reported(const kl_report& report) {
  if (report.status == KL_OK) return;
  const kl_status status = report.status;
  const uint64_t at = report.position - 1;
  switch (report.cause) {
    case KL_CAUSE_NOT_FINITE: fail(status, "element {} of the tensor to quantize is NaN or infinite", at);
    case KL_CAUSE_TOO_LARGE:
      fail(status, "element {} of the tensor to quantize is too large for the format's scale", at);
    case KL_CAUSE_BAD_TABLE: fail(status, "entry {} of the table is below the one before, or outside -1 to 1", at);
    case KL_CAUSE_BAD_IMPORTANCE: fail(status, "element {} of the importance is negative, NaN or infinite", at);
    case KL_CAUSE_BAD_INDEX: fail(status, "element {} of the indices is out of range", at);
    case KL_CAUSE_BAD_ORDER: fail(status, "entry {} of the column order is out of range", at);
    case KL_CAUSE_BAD_COUNTS:
      fail(status, "the experts' counts of rows, as far as entry {}, are negative or do not add up to the rows of x",
           at);
    case KL_CAUSE_NO_ROOM:
      fail(status, "a compressed stream does not fit its buffer; it needs {} bytes", report.position);
    case KL_CAUSE_NOT_A_STREAM: fail(status, "the input for element {} is not a compressed stream", at);
    case KL_CAUSE_CUT: fail(status, "the compressed stream for element {} is cut short", at);
    case KL_CAUSE_DAMAGED: fail(status, "the compressed stream is damaged where it holds element {}", at);
    case KL_CAUSE_TOO_NEW:
      fail(status, "the compressed stream for element {} is of a later version; install a newer kernlet", at);
    case KL_CAUSE_OTHER_ARRAY:
      fail(status, "the compressed stream for element {} has another type or length than its output", at);
    case KL_CAUSE_BAD_OFFSETS:
      fail(status, "the offsets must rise from 0 to the number of entries, and element {} does not", at);
    case KL_CAUSE_OVERFLOW: fail(status, "element {} of the product does not fit i32; ask for i64", at);
    default: throw Error(status, text_of_addon_fault(report.cause, at));
  }
}

}  // namespace kernlet
