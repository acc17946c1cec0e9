// One call of the API. Every operation takes the same path through it: check, cut, plan, run.
#pragma once

#include <initializer_list>

#include "core/runtime/context.hpp"
#include "core/runtime/planner.hpp"

namespace kernlet {

class Call {
 public:
  // A scratch query goes through the same steps, but only plans them and adds up their memory.
  enum class Mode : uint8_t { kRun, kMeasure };

  Call(Context& context, const kl_call& settings, Mode mode);

  // Comes first: checks the caller's operands as a whole. `operations` are those that the steps will use.
  void begin(Operands operands, std::initializer_list<std::string_view> operations);

  // A packed vector that lasts as long as the call: on the device, or on the host if operands are staged.
  kl_tensor temporary(int32_t dtype, int64_t count);
  void zero(const kl_tensor& temporary);

  void run(const Step& step);
  void copy(const Region& from, const Region& to);

  // Comes last. A blocking call waits here, and throws a fault that it has no report for.
  void finish();

  [[nodiscard]] uint64_t measured_scratch() const;

 private:
  void choose_kernel(std::initializer_list<std::string_view> operations);
  void* take_scratch(int64_t bytes);
  void run_piece(const Step& step, const Piece& piece, const Operands& operands);

  Context& context_;
  Device& device_;
  DeviceScope scope_;
  kl_call settings_;
  Mode mode_;
  bool staged_ = false;
  std::string_view forced_operation_;  // The one that settings_.kernel serves.
  kl_report* report_ = nullptr;
  bool owns_report_ = false;
  kl_report host_report_{};
  int64_t scratch_taken_ = 0;
  kl_buffer kernel_scratch_{};  // Shared by the pieces and steps, which run one after another.
  std::vector<Allocation> allocations_;
};

}  // namespace kernlet
