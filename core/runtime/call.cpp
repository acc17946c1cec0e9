#include "core/runtime/call.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/placement.hpp"
#include "core/runtime/staging.hpp"

namespace kernlet {
namespace {

// The device memory that a call stages host operands through, unless its smallest piece needs more.
constexpr int64_t kStagingBytes = int64_t{256} << 20;

Device& host_device() {
  static Device& device = *make_host_device().release();
  return device;
}

kl_tensor vector_on(const Device& device, void* data, int32_t dtype, int64_t count) {
  kl_tensor tensor = host_tensor(data, dtype, {count});
  tensor.device = device.type();
  tensor.device_id = device.id();
  return tensor;
}

}  // namespace

Call::Call(Context& context, const kl_call& settings, Mode mode)
    : context_(context), device_(context.device()), scope_(device_), settings_(settings), mode_(mode) {}

void Call::begin(Operands operands, std::initializer_list<std::string_view> operations) {
  check_devices(operands, device_);
  if (mode_ == Mode::kMeasure) return;
  choose_kernel(operations);
  const auto on_host =
      std::ranges::find_if(operands, [&](const Operand& each) { return needs_staging(each, device_); });
  staged_ = on_host != operands.end();
  if (staged_) {
    if (device_.is_capturing(settings_.stream)) {
      fail(KL_INVALID, "{} is in host memory, so the call would block, and the stream is being captured",
           on_host->name);
    }
    if ((settings_.flags & KL_CALL_NO_ALLOCATION) != 0 && operations.size() > 0) {
      fail(KL_NO_MEMORY, "{} is in host memory and must be staged, which KL_CALL_NO_ALLOCATION forbids", on_host->name);
    }
    settings_.flags &= ~uint32_t{KL_CALL_WEIGHTS_READY};  // Our own copies precede each kernel.
  }
  if (const auto bytes = static_cast<int64_t>(settings_.scratch.bytes); bytes > 0) {
    operands.emplace_back("call.scratch", Access::kWrite, vector_on(device_, settings_.scratch.data, KL_U8, bytes));
  }
  if (settings_.report != nullptr) {
    operands.emplace_back("call.report", Access::kUpdate,
                          vector_on(device_, settings_.report, KL_U8, sizeof(kl_report)));
  }
  check_memory(operands, device_, settings_.stream);

  report_ = settings_.report;
  if (report_ != nullptr || operations.size() == 0) return;
  owns_report_ = staged_ || device_.type() == KL_CPU;
  report_ = owns_report_ ? &host_report_ : context_.report();
  if (staged_) {
    allocations_.push_back(allocate(device_, Memory::kDevice, sizeof(kl_report)));
    report_ = static_cast<kl_report*>(allocations_.back().get());
    device_.zero(report_, sizeof(kl_report), settings_.stream);
  }
}

void Call::choose_kernel(std::initializer_list<std::string_view> operations) {
  if (settings_.kernel == nullptr) return;
  for (const Backend::Kernel& kernel : context_.backend().kernels()) {
    if (kernel.name == settings_.kernel && std::ranges::count(operations, kernel.operation) > 0) {
      forced_operation_ = kernel.operation;
      return;
    }
  }
  fail(KL_INVALID, "call.kernel is \"{}\", which is none of the {} backend's kernels for this call", settings_.kernel,
       context_.backend().name());
}

void* Call::take_scratch(int64_t bytes) {
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(settings_.scratch.data) % kAlignment);
  const int64_t offset = (kAlignment - misalignment) % kAlignment + scratch_taken_;
  if (mode_ == Mode::kMeasure || offset + bytes <= static_cast<int64_t>(settings_.scratch.bytes)) {
    scratch_taken_ += round_up(bytes, kAlignment);
    return advance(settings_.scratch.data, offset);
  }
  if ((settings_.flags & KL_CALL_NO_ALLOCATION) != 0) {
    fail(KL_NO_MEMORY, "call.scratch has {} bytes and KL_CALL_NO_ALLOCATION is set; the call needs at least {}",
         settings_.scratch.bytes, offset + bytes);
  }
  allocations_.push_back(allocate(device_, Memory::kQueued, bytes, settings_.stream));
  return allocations_.back().get();
}

// With room to align a buffer that starts anywhere.
uint64_t Call::measured_scratch() const { return scratch_taken_ == 0 ? 0 : scratch_taken_ + kAlignment; }

kl_tensor Call::temporary(int32_t dtype, int64_t count) {
  const int64_t bytes = count * element_bytes(dtype);
  if (!staged_) return vector_on(device_, take_scratch(bytes), dtype, count);
  allocations_.push_back(allocate(host_device(), Memory::kDevice, std::max<int64_t>(bytes, 1)));
  return vector_on(host_device(), allocations_.back().get(), dtype, count);
}

void Call::zero(const kl_tensor& temporary) {
  if (mode_ == Mode::kMeasure) return;
  (staged_ ? host_device() : device_)
      .zero(temporary.data, temporary.shape[0] * element_bytes(temporary.dtype), settings_.stream);
}

void Call::run(const Step& step) {
  if (step.is_empty()) return;
  const Operands whole = step.operands(step.whole());
  if (!staged_ || std::ranges::none_of(whole, [&](const Operand& each) { return needs_staging(each, device_); })) {
    run_piece(step, step.whole(), whole);
    return;
  }
  Staging(device_, settings_.stream, step, kStagingBytes).run([&](const Piece& piece, const Operands& operands) {
    run_piece(step, piece, operands);
  });
}

void Call::run_piece(const Step& step, const Piece& piece, const Operands& operands) {
  std::vector<const void*> pointers(operands.size());
  std::ranges::transform(operands, pointers.begin(), &Operand::pointer);
  kl_call call = settings_;
  call.report = report_;
  if (forced_operation_ != step.operation) call.kernel = nullptr;
  const kl_job job{sizeof(kl_job), static_cast<uint32_t>(pointers.size()), pointers.data(), nullptr, &call,
                   piece[0].begin};

  const kl_plan plan = context_.backend().plan(step.operation, job);
  if (plan.scratch_bytes > kernel_scratch_.bytes) {
    kernel_scratch_ = {take_scratch(static_cast<int64_t>(plan.scratch_bytes)), plan.scratch_bytes};
  }
  call.scratch = kernel_scratch_;
  if (mode_ == Mode::kRun) context_.backend().run(step.operation, job, plan);
}

void Call::copy(const Region& from, const Region& to) {
  if (from.bytes() > 0) device_.copy(from, to, settings_.stream);
}

void Call::finish() {
  if (owns_report_) {
    raise_reported_fault(device_, report_, settings_.stream);
  } else if (staged_) {
    device_.synchronize(settings_.stream);
  }
}

}  // namespace kernlet
