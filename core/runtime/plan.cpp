#include "core/runtime/plan.hpp"

#include <cstring>

#include "core/base/error.hpp"
#include "core/base/json.hpp"
#include "core/base/tensors.hpp"

namespace kernlet {

Plan::Plan(const char* function, Context& context, const Provider& provider, const kl_plan_options& options,
           PlanArguments arguments, Operation operation)
    : function_(function),
      context_(context),
      provider_(provider),
      kernel_(options.kernel != nullptr ? options.kernel : ""),
      tile_(options.tile != nullptr ? options.tile : ""),
      split_k_(options.split_k),
      arguments_(std::move(arguments)),
      operation_(std::move(operation)) {
  if (split_k_ < 0) fail(KL_INVALID, "plan_options.split_k is {}; expected a number of blocks, or 0", split_k_);
  if (!kernel_.empty() || !tile_.empty() || split_k_ != 0) kept_backend_ = &provider.backend();
  take_frame();
}

Plan::~Plan() {
  for (Frame* frame = frames_.load(); frame != nullptr;) delete std::exchange(frame, frame->next);
}

kl_forced Plan::forced() const {
  return {kernel_.empty() ? nullptr : kernel_.c_str(), tile_.empty() ? nullptr : tile_.c_str(), split_k_};
}

void Plan::run(Call& call, const std::function<void*(size_t)>& address_of, const NewOptions& options) const {
  std::vector<std::byte> bytes = arguments_.bytes;
  for (size_t i = 0; i < arguments_.addresses.size(); ++i) {
    void* address = address_of(i);
    std::memcpy(&bytes[arguments_.addresses[i].at], static_cast<const void*>(&address), sizeof(address));
  }
  if (options.data != nullptr) std::memcpy(&bytes[arguments_.options_at], options.data, options.leading_bytes);
  operation_(call, bytes.data());
  call.finish();
}

std::unique_ptr<Recording> Plan::record(const Backend& backend) const {
  auto recording = std::make_unique<Recording>(backend);
  Call call(context_, *recording, forced());
  run(call, [&](size_t i) { return Recording::stand_in(i, arguments_.addresses[i].remainder); }, {});
  if (split_k_ != 0 && !recording->has_split(split_k_)) {
    fail(KL_UNSUPPORTED, "plan_options.split_k is {}, but the {} backend does not split this operation", split_k_,
         backend.name());
  }
  return recording;
}

Plan::TakenFrame Plan::take_frame() {
  const Backend& backend = kept_backend_ != nullptr ? *kept_backend_ : provider_.backend();
  for (Frame* frame = frames_.load(std::memory_order_acquire); frame != nullptr; frame = frame->next) {
    if (frame->is_taken.exchange(true, std::memory_order_acquire)) continue;
    TakenFrame taken(frame);
    if (&frame->recording->backend() != &backend) frame->recording = record(backend);
    return taken;
  }
  auto* frame = new Frame{.recording = record(backend)};
  frame->next = frames_.load();
  while (!frames_.compare_exchange_weak(frame->next, frame)) {
  }
  return TakenFrame(frame);
}

void Plan::launch(void* const* addresses, int64_t count, const kl_call& call, const NewOptions& options) {
  const size_t expected = arguments_.addresses.size();
  if (count != static_cast<int64_t>(expected)) {
    std::vector<std::string> names(expected);
    std::ranges::transform(arguments_.addresses, names.begin(), &PlanArguments::Address::name);
    fail(KL_INVALID, "count is {}; expected {}, for {}", count, expected, join(names, ", "));
  }
  if (addresses == nullptr && expected > 0) fail(KL_INVALID, "addresses is NULL");
  if (call.kernel != nullptr) fail(KL_INVALID, "call.kernel is set; a plan is forced when it is made");
  bool is_aligned_alike = true;
  for (size_t i = 0; i < expected; ++i) {
    const uintptr_t remainder = reinterpret_cast<uintptr_t>(addresses[i]) % Recording::kKeptAlignment;
    is_aligned_alike = is_aligned_alike && remainder == arguments_.addresses[i].remainder;
  }

  const TakenFrame frame = take_frame();
  Recording& recording = *frame->recording;
  Device& device = context_.device();
  if (const DeviceScope scope(device, recording.purpose());
      is_aligned_alike && recording.bind({addresses, expected}, call, device)) {
    kl_report own_report{};
    kl_call settings = call;
    if (call.report == nullptr) settings.report = device.type() == KL_CPU ? &own_report : context_.report();
    recording.replay(settings, device, options.data);
    throw_if_reported(own_report);
    return;
  }
  Call whole(context_, recording.backend(), call, forced());
  run(whole, [&](size_t i) { return addresses[i]; }, options);
}

uint64_t Plan::scratch_bytes() { return take_frame()->recording->scratch_bytes(); }

std::string Plan::describe() {
  const TakenFrame frame = take_frame();
  std::vector<std::string> names;
  names.reserve(arguments_.addresses.size());
  for (const PlanArguments::Address& each : arguments_.addresses) names.push_back(json_string(each.name));
  return json_object({{"addresses", json_array(names)},
                      {"backend", json_string(frame->recording->backend().name())},
                      {"steps", frame->recording->describe_steps()}});
}

}  // namespace kernlet
