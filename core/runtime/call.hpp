// One call of the API. Every operation takes the same path through it: check, cut, choose, run.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/runtime/context.hpp"
#include "core/runtime/recording.hpp"
#include "core/runtime/workspace.hpp"

namespace kernlet {

class Call {
 public:
  // Memory that lasts as long as the call: on the device, or on the host if operands are staged.
  struct Temporary {
    kl_tensor bytes;
    int64_t length;  // How much of the axis it serves at once.

    [[nodiscard]] kl_tensor vector(int64_t offset, int32_t dtype, int64_t count) const;
  };

  Call(Context& context, const Backend& backend, const kl_call& settings, const kl_forced& forced);
  // For a plan. The call goes through the same steps, as if its operands were on the device, and runs none.
  Call(Context& context, Recording& recording, const kl_forced& forced);
  // For a scratch query, which only adds up their memory.
  Call(Context& context, const Backend& backend);

  // Comes first: checks the caller's operands as a whole. `operations` are those that the steps will use, the main one
  // first.
  void begin(Operands operands, std::initializer_list<std::string_view> operations);

  // At most one for a call. `cost` gives the bytes needed for a piece of the axis.
  Temporary temporary(Axis axis, const Cost& cost);
  // The same, on the device even if operands are staged.
  Temporary temporary_on_device(Axis axis, const Cost& cost);
  void zero(const kl_tensor& temporary);

  // For progress, an operation of several steps gives the sum of their sizes.
  void expect_work(int64_t total) { total_work_ = total; }

  // Whether the backend has a kernel for the whole step.
  [[nodiscard]] bool can_run(const Step& step) const;
  void run(const Step& step);
  // The elements of a step of this depth that a display's watchdog allows in one launch.
  [[nodiscard]] int64_t most_in_launch(int64_t depth) const;
  void copy(const Region& from, const Region& to);
  // These two are for a fault in data that the host has found, in a staged call.
  void report(int32_t cause, int64_t index);
  void poison(const Region& output, int32_t dtype);

  // Comes last. A blocking call throws a fault here that it has no report for.
  void finish();

  [[nodiscard]] bool is_on_gpu() const { return device_.type() != KL_CPU; }
  // After `begin`. The host may then read the operands that are in its memory.
  [[nodiscard]] bool is_staged() const { return staged_; }
  [[nodiscard]] std::string_view forced_operation() const { return forcing_.operation(); }
  // An operation that would read an operand on the host asks this first. A plan then runs it whole at each launch.
  [[nodiscard]] bool may_read_operands();
  [[nodiscard]] const Backend& backend() const { return backend_; }
  // The caller's scratch with which nothing is cut or allocated, wherever it starts.
  [[nodiscard]] uint64_t measured_scratch() const;

 private:
  Call(Context& context, const Backend& backend, const kl_call& settings, const kl_forced& forced, bool runs,
       Recording* recording);

  [[nodiscard]] bool blocks() const { return staged_ || device_.type() == KL_CPU; }
  Workspace::Room fit(const Step& step, const Axes& axes, const Cost& cost, Workspace::Use use);
  // The axes of the largest piece that the watchdog and the step's most scratch allow.
  Axes largest_piece(const Step& step);
  // No piece is longer than `largest` along any axis.
  void run_in_place(const Step& step, Axes largest, const Operands& whole);
  void run_staged(const Step& step, const Axes& largest);
  // The most scratch that any piece of the cut needs, with operands as `arrange` gives them.
  int64_t scratch_of_cut(const Step& step, const Piece& first, const std::function<Operands(const Piece&)>& arrange);
  void run_piece(const Step& step, const Piece& piece, const Operands& operands, kl_buffer scratch, kl_report* report);
  void run_job(ChosenJob& job, kl_buffer scratch, kl_report* report);
  void report_progress(const Piece& piece);

  Context& context_;
  Device& device_;
  DeviceScope scope_;
  const Backend& backend_;  // A swap does not reach a call that has begun.
  kl_call settings_;
  Forcing forcing_;
  bool runs_;
  Recording* recording_;
  Workspace workspace_;
  bool staged_ = false;
  kl_report* report_ = nullptr;
  kl_report own_report_{};  // On the host.
  Workspace::Room temporary_{};
  Allocation host_temporary_;
  int64_t total_work_ = 0;
  int64_t work_done_ = 0;
};

}  // namespace kernlet
