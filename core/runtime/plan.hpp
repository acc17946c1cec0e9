// An operation with its arguments, which is recorded once and then launched on new addresses. See kernlet/plan.h.
#pragma once

#include <atomic>
#include <functional>

#include "core/runtime/call.hpp"

namespace kernlet {

// Copies of the structs that the caller passed, one after another, and where each buffer's pointer is among them.
struct PlanArguments {
  struct Address {
    std::string name;
    size_t at;
    uintptr_t remainder;  // By Recording::kKeptAlignment.
  };

  std::vector<std::byte> bytes;
  std::vector<Address> addresses;
  size_t options_at = 0;
};

class Plan {
 public:
  // Runs on a copy of the arguments' bytes.
  using Operation = std::function<void(Call&, const std::byte*)>;

  // The options of one launch. `leading_bytes` of them take the place of the planned ones; the rest holds tensors.
  struct NewOptions {
    const void* data = nullptr;
    size_t leading_bytes = 0;
  };

  Plan(const char* function, Context& context, const Provider& provider, const kl_plan_options& options,
       PlanArguments arguments, Operation operation);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan();

  // The entry point that made it.
  [[nodiscard]] std::string_view function() const { return function_; }
  [[nodiscard]] const void* options() const { return &arguments_.bytes[arguments_.options_at]; }

  void launch(void* const* addresses, int64_t count, const kl_call& call, const NewOptions& options);
  [[nodiscard]] uint64_t scratch_bytes();
  [[nodiscard]] std::string describe();

 private:
  // A launch writes its addresses into a recording, so there is one for each thread that launches at the same time.
  struct Frame {
    std::unique_ptr<Recording> recording;
    std::atomic<bool> is_taken = true;
    Frame* next = nullptr;
  };
  struct GiveBack {
    void operator()(Frame* frame) const { frame->is_taken.store(false, std::memory_order_release); }
  };
  using TakenFrame = std::unique_ptr<Frame, GiveBack>;

  // One whose recording is of the backend that serves the plan now.
  TakenFrame take_frame();
  [[nodiscard]] std::unique_ptr<Recording> record(const Backend& backend) const;
  // On the arguments with these addresses.
  void run(Call& call, const std::function<void*(size_t)>& address_of, const NewOptions& options) const;
  [[nodiscard]] kl_forced forced() const;

  const char* function_;
  Context& context_;
  const Provider& provider_;
  std::string kernel_;
  std::string tile_;
  int64_t split_k_;
  const Backend* kept_backend_ = nullptr;  // Of a forced plan.
  PlanArguments arguments_;
  Operation operation_;
  std::atomic<Frame*> frames_ = nullptr;
};

}  // namespace kernlet
