#include "core/runtime/job.hpp"

#include <cstring>

#include "core/base/error.hpp"

namespace kernlet {
namespace {

bool matches(const char* wanted, const char* own) {
  return wanted == nullptr || (own != nullptr && std::strcmp(wanted, own) == 0);
}

}  // namespace

void Forcing::assign(const Backend& backend, std::initializer_list<std::string_view> operations, const char* argument) {
  if (operations.size() > 0) split_operation_ = *operations.begin();
  if (forced_.kernel == nullptr && forced_.tile == nullptr) return;
  for (const std::string_view operation : operations) {
    for (const kl_kernel_info& kernel : backend.kernels()) {
      if (kernel.operation == nullptr || kernel.operation != operation || !matches(forced_.tile, kernel.tile)) continue;
      if (!matches(forced_.kernel, kernel.name) && !matches(forced_.kernel, kernel.function)) continue;
      kernel_operation_ = kernel.operation;
      return;
    }
  }
  if (forced_.tile == nullptr) {
    fail(KL_INVALID, "{}.kernel is \"{}\", which is none of the {} backend's kernels for this call", argument,
         forced_.kernel, backend.name());
  }
  fail(KL_INVALID, "{}.tile is \"{}\", and the {} backend has no {} with that tile for this call", argument,
       forced_.tile, backend.name(), forced_.kernel != nullptr ? forced_.kernel : "kernel");
}

kl_forced Forcing::on(std::string_view operation) const {
  kl_forced own = operation == kernel_operation_ ? forced_ : kl_forced{};
  own.split_k = operation == split_operation_ ? forced_.split_k : 0;
  return own;
}

ChosenJob::ChosenJob(const Backend& backend, const kl_call& settings, const Forcing& forcing, const Step& step,
                     const Piece& piece, const Operands& operands)
    : name(step.operation),
      operation(backend.find(name)),
      operands(operands),
      pointers(pointers_to(operands)),
      options(step.options_of ? step.options_of(piece) : step.options),
      call(settings) {
  job.operands = pointers.data();
  job.operand_count = std::ssize(pointers);
  job.options = options.data;
  job.call = &call;
  job.forced = forcing.on(name);
  for (size_t i = 0; i < piece.size(); ++i)
    job.axes[i] = {step.axes[i].origin + piece[i].begin, piece[i].length(), step.axes[i].whole};
  choice = backend.choose(operation, job);
}

}  // namespace kernlet
