// A piece of a step as the backend takes it, with the backend's choice of kernel.
#pragma once

#include <initializer_list>
#include <string_view>

#include "core/runtime/backend.hpp"
#include "core/runtime/planner.hpp"

namespace kernlet {

// What the caller forces, and on which of a call's operations.
class Forcing {
 public:
  explicit Forcing(const kl_forced& forced) : forced_(forced) {}

  // A split is for the first of the operations, and a kernel or a tile for the first that has it. Throws if none has.
  // `argument` is the struct that the caller set.
  void assign(const Backend& backend, std::initializer_list<std::string_view> operations, const char* argument);

  // The one that the forced kernel or tile serves. Empty if neither is forced.
  [[nodiscard]] std::string_view operation() const { return kernel_operation_; }
  [[nodiscard]] kl_forced on(std::string_view operation) const;

 private:
  kl_forced forced_;
  std::string_view split_operation_;
  std::string_view kernel_operation_;
};

// The operands must outlive it.
struct ChosenJob {
  ChosenJob(const Backend& backend, const kl_call& settings, const Forcing& forcing, const Step& step,
            const Piece& piece, const Operands& operands);
  ChosenJob(const ChosenJob&) = delete;
  ChosenJob& operator=(const ChosenJob&) = delete;

  const char* name;
  int32_t operation;
  const Operands& operands;
  std::vector<const void*> pointers;
  OptionsView options;
  kl_call call;
  kl_job job{};
  kl_choice choice{};
};

}  // namespace kernlet
