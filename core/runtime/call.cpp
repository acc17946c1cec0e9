#include "core/runtime/call.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/fork.hpp"
#include "core/base/tensors.hpp"
#include "core/formats/poison.hpp"
#include "core/runtime/host_device.hpp"
#include "core/runtime/placement.hpp"
#include "core/runtime/staging.hpp"
#include "loader/driver.hpp"

namespace kernlet {
namespace {

constexpr int64_t kMostHostTemporary = int64_t{1} << 30;
constexpr int64_t kBytesBetweenProgress = 32 << 20;

Device& host_device() {
  return made_once([] { return new HostDevice; });
}

kl_tensor bytes_on(const Device& device, void* data, int64_t count) {
  return {data, device.type(), device.id(), KL_U8, 1, 0, {count}, {}};
}

int64_t bytes_in(const Operands& operands) {
  int64_t bytes = 0;
  for_each_buffer(operands, [&](const Operand& operand, int part) { bytes += operand.buffer(part).bytes(); });
  return bytes;
}

Axes shortened_to(Axes axes, const Piece& piece) {
  for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis].length = piece[axis].length();
  return axes;
}

kl_call with_scratch(kl_buffer scratch) {
  auto settings = sized<kl_call>();
  settings.scratch = scratch;
  return settings;
}

}  // namespace

kl_tensor Call::Temporary::vector(int64_t offset, int32_t dtype, int64_t count) const {
  return {advance(bytes.data, offset), bytes.device, bytes.device_id, dtype, 1, 0, {count}, {}};
}

Call::Call(Context& context, const Backend& backend, const kl_call& settings, const kl_forced& forced, bool runs,
           Recording* recording)
    : context_(context),
      device_(context.device()),
      scope_(device_),
      backend_(backend),
      settings_(settings),
      forcing_(forced),
      runs_(runs),
      recording_(recording),
      workspace_(device_, context.pool(), settings_, !runs) {}

Call::Call(Context& context, const Backend& backend, const kl_call& settings, const kl_forced& forced)
    : Call(context, backend, settings, forced, true, nullptr) {}

Call::Call(Context& context, Recording& recording, const kl_forced& forced)
    : Call(context, recording.backend(), with_scratch(Recording::stand_in_for_scratch()), forced, false, &recording) {}

Call::Call(Context& context, const Backend& backend) : Call(context, backend, with_scratch({}), {}, false, nullptr) {}

void Call::begin(Operands operands, std::initializer_list<std::string_view> operations) {
  check_devices(operands, device_);
  forcing_.assign(backend_, operations, settings_.kernel != nullptr ? "call" : "plan_options");
  if (recording_ != nullptr) recording_->note_operands(operands, device_);
  if (!runs_) return;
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
    operands.emplace_back("call.scratch", Access::kWrite, bytes_on(device_, settings_.scratch.data, bytes));
  }
  if (settings_.report != nullptr) {
    operands.emplace_back("call.report", Access::kUpdate, bytes_on(device_, settings_.report, sizeof(kl_report)))
        .may_be_pinned = true;
  }
  check_memory(operands, device_, settings_.stream);

  // Earlier work on the stream may still be writing the host operands, and threads of ours will read them.
  if (staged_ && operations.size() > 0) device_.synchronize(settings_.stream);
  report_ = settings_.report;
  if (report_ == nullptr) report_ = blocks() ? &own_report_ : context_.report();
}

bool Call::may_read_operands() {
  if (recording_ != nullptr) recording_->forbid_replay();
  return runs_;
}

uint64_t Call::measured_scratch() const {
  return workspace_.used_scratch() == 0 ? 0 : workspace_.used_scratch() + kAlignment;
}

Call::Temporary Call::temporary_on_device(Axis axis, const Cost& cost) {
  temporary_ = workspace_.fit({axis}, cost, Workspace::Use::kTemporary);
  return {bytes_on(device_, temporary_.memory.data, cost(temporary_.first)), temporary_.first[0].length()};
}

Call::Temporary Call::temporary(Axis axis, const Cost& cost) {
  if (!staged_) return temporary_on_device(axis, cost);
  const Piece first = choose_first_piece({axis}, kMostHostTemporary, cost);
  host_temporary_ = allocate(host_device(), Memory::kDevice, cost(first));
  return {bytes_on(host_device(), host_temporary_.get(), cost(first)), first[0].length()};
}

void Call::zero(const kl_tensor& temporary) {
  const int64_t bytes = temporary.shape[0] * element_bytes(temporary.dtype);
  if (recording_ != nullptr) recording_->note_zeroing(temporary.data, bytes);
  if (runs_)
    (temporary.device == device_.type() ? device_ : host_device()).zero(temporary.data, bytes, settings_.stream);
}

bool Call::can_run(const Step& step) const {
  try {
    const Operands operands = step.operands(whole_of(step.axes));
    const ChosenJob chosen(backend_, settings_, forcing_, step, whole_of(step.axes), operands);
    return true;
  } catch (const Error& error) {
    if (error.status() != KL_UNSUPPORTED) throw;
    return false;
  }
}

void Call::run(const Step& step) {
  const Piece whole = whole_of(step.axes);
  if (size_of(whole) == 0) return;
  if (total_work_ == 0) total_work_ = size_of(whole);
  const Axes largest = largest_piece(step);
  if (staged_) {
    run_staged(step, largest);
  } else {
    run_in_place(step, largest, step.operands(whole));
  }
}

Axes Call::largest_piece(const Step& step) {
  Axes largest = step.axes;
  const auto keep_within = [&](int64_t most, const Cost& cost) {
    if (cost(whole_of(largest)) > most) largest = shortened_to(largest, choose_first_piece(largest, most, cost));
  };
  if (step.depth != 0) keep_within(most_in_launch(step.depth), size_of);
  if (step.most_scratch != 0)
    keep_within(step.most_scratch, [&](const Piece& first) { return scratch_of_cut(step, first, step.operands); });
  return largest;
}

// Windows ends a launch after 2 s. The slowest dense kernels, on the CUDA cores, take a quarter of that for so much
// work. The tensor cores still take milliseconds, so the cuts cost them little.
int64_t Call::most_in_launch(int64_t depth) const {
  constexpr int64_t kMicroseconds = 500'000;
  constexpr int64_t kMultiplyAddsPerCycle = 8;  // Of a multiprocessor.
  constexpr int kLowestClockMhz = 500;
  const Gpu* gpu = backend_.gpu();
  if (depth == 0 || gpu == nullptr || !gpu->has_watchdog) return INT64_MAX;
  return kMicroseconds * std::max(gpu->clock_mhz, kLowestClockMhz) * kMultiplyAddsPerCycle * gpu->multiprocessors /
         depth;
}

// In place, shrinking comes before cutting, since every piece would fill the same scratch again.
Workspace::Room Call::fit(const Step& step, const Axes& axes, const Cost& cost, Workspace::Use use) {
  Axes uncut = axes;
  for (Axis& axis : uncut) axis.step = axis.length;
  for (bool can_shrink = static_cast<bool>(step.shrink); can_shrink; can_shrink = step.shrink()) {
    try {
      return workspace_.fit(staged_ ? axes : uncut, cost, use, step.most_scratch);
    } catch (const Error& error) {
      if (error.status() != KL_NO_MEMORY) throw;
    }
  }
  return workspace_.fit(axes, cost, use, step.most_scratch);
}

void Call::run_in_place(const Step& step, Axes largest, const Operands& whole) {
  const Piece all = whole_of(step.axes);
  std::optional<ChosenJob> uncut;  // Most calls are not cut, and choose only once.
  if (blocks() && settings_.progress != nullptr) {
    // An operand that no cut makes smaller must not lead to the finest.
    const auto cost = [&](const Piece& each) { return bytes_in(step.operands(each)); };
    largest =
        shortened_to(largest, choose_first_piece(largest, kBytesBetweenProgress + cost(finest_piece(largest)), cost));
  } else if (whole_of(largest) == all &&
             uncut.emplace(backend_, settings_, forcing_, step, all, whole).choice.scratch_bytes == 0) {
    run_job(*uncut, {}, report_);
    return;
  }
  if (step.shrink || step.options_of) uncut.reset();  // Shrinking changes the choice, and other pieces the options.
  const auto cost = [&](const Piece& first) {
    return uncut && first == all ? static_cast<int64_t>(uncut->choice.scratch_bytes)
                                 : scratch_of_cut(step, first, step.operands);
  };
  const Workspace::Room room = fit(step, largest, cost, Workspace::Use::kScratch);
  if (uncut && room.first == all) {
    run_job(*uncut, room.memory, report_);
    return;
  }
  for_each_piece(step.axes, room.first, [&](const Piece& piece) {
    run_piece(step, piece, step.operands(piece), room.memory, report_);
    report_progress(piece);
  });
}

void Call::run_staged(const Step& step, const Axes& largest) {
  // The call's own report travels as one more operand.
  const bool stages_report = report_ == &own_report_;
  Step travelling = step;
  travelling.operands = [&](const Piece& piece) {
    Operands operands = step.operands(piece);
    operands.emplace_back("the report", Access::kUpdate,
                          bytes_on(host_device(), &own_report_, stages_report ? sizeof(kl_report) : 0));
    return operands;
  };
  const auto without_report = [](Operands operands) {
    operands.pop_back();
    return operands;
  };
  const auto cost = [&](const Piece& first) {
    const StagingLayout layout(travelling, first, device_);
    return layout.bytes + scratch_of_cut(step, first, [&](const Piece& piece) {
             return without_report(
                 layout.on_device(travelling.operands(piece), device_, [](size_t) { return nullptr; }));
           });
  };
  const Workspace::Room room = fit(step, largest, cost, Workspace::Use::kStaging);
  const int64_t staged_bytes = StagingLayout(travelling, room.first, device_).bytes;
  const kl_buffer scratch{advance(room.memory.data, staged_bytes), room.memory.bytes - staged_bytes};

  Staging(device_, context_.lanes(), settings_.stream)
      .run(
          travelling, room.first, room.memory.data,
          [&](const Piece& piece, const Operands& operands) {
            auto* report = stages_report ? static_cast<kl_report*>(operands.back().value.view.data) : report_;
            run_piece(step, piece, without_report(operands), scratch, report);
            if (step.collect) step.collect(operands);
          },
          [&](const Piece& piece) { report_progress(piece); });
}

int64_t Call::scratch_of_cut(const Step& step, const Piece& first,
                             const std::function<Operands(const Piece&)>& arrange) {
  uint64_t most = 0;  // A smaller piece may get a kernel that needs more.
  for_each_shape(step.axes, first, [&](const Piece& piece) {
    most = std::max(most, ChosenJob(backend_, settings_, forcing_, step, piece, arrange(piece)).choice.scratch_bytes);
  });
  return static_cast<int64_t>(most);
}

void Call::run_piece(const Step& step, const Piece& piece, const Operands& operands, kl_buffer scratch,
                     kl_report* report) {
  ChosenJob job(backend_, settings_, forcing_, step, piece, operands);
  run_job(job, scratch, report);
}

void Call::run_job(ChosenJob& job, kl_buffer scratch, kl_report* report) {
  if (job.choice.scratch_bytes > scratch.bytes) {
    fail(KL_INTERNAL, "the {} backend wants more scratch for one piece than for another of its shape", backend_.name());
  }
  job.call.scratch = scratch;
  job.call.report = report;
  if (recording_ != nullptr) recording_->note_step(job);
  if (runs_) backend_.run(job.operation, job.job, job.choice);
}

void Call::report_progress(const Piece& piece) {
  work_done_ += size_of(piece);
  if (!blocks() || settings_.progress == nullptr) return;
  if (settings_.progress(settings_.user, std::min(work_done_, total_work_), total_work_) != 0) {
    fail(KL_CANCELLED, "the progress callback cancelled the call, whose outputs may be partly written");
  }
}

void Call::copy(const Region& from, const Region& to) {
  if (from.bytes() == 0) return;
  device_.copy(from, to, settings_.stream);
  if (staged_) device_.synchronize(settings_.stream);
}

void Call::report(int32_t cause, int64_t index) {
  kl_report seen = own_report_;
  const Region on_host{&seen, sizeof(seen)};
  const Region on_device{report_, sizeof(seen)};
  if (report_ != &own_report_) copy(on_device, on_host);
  const auto position = static_cast<uint64_t>(index) + 1;
  if (seen.position != 0 && seen.position <= position) return;
  seen = {KL_BAD_DATA, cause, position};
  if (report_ == &own_report_) {
    own_report_ = seen;
  } else {
    copy(on_host, on_device);
  }
}

void Call::poison(const Region& output, int32_t dtype) {
  std::vector<u64> words(divide_up<int64_t>(std::min<int64_t>(output.row_bytes, 1 << 20), sizeof(u64)));
  const auto most = static_cast<int64_t>(words.size() * sizeof(u64));
  for (int64_t i = 0; i < most / element_bytes(dtype); ++i) store_poison(words.data(), dtype, i);
  for (int64_t row = 0; row < output.rows; ++row) {
    for (int64_t done = 0; done < output.row_bytes; done += most) {
      const int64_t bytes = std::min(most, output.row_bytes - done);
      copy({words.data(), bytes}, {advance(output.data, row * output.pitch + done), bytes});
    }
  }
}

void Call::finish() {
  if (recording_ != nullptr) recording_->note_scratch(workspace_.used_scratch());
  throw_if_reported(own_report_);
}

}  // namespace kernlet
