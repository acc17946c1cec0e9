#include "core/runtime/declarations.hpp"

#include <span>

#include "core/base/c_interface.hpp"

namespace kernlet {
namespace {

const char* fault_in(const kl_operand_declaration& operand, const kl_declaration& operation) {
  const bool is_first = &operand == operation.operands;
  if (operand.name == nullptr || operand.dtypes[0] == 0) return "an operand needs a name and a type";
  if (operand.access > KL_UPDATE) return "an operand's access must be KL_READ, KL_WRITE or KL_UPDATE";
  if ((operand.flags & ~uint32_t{KL_OPERAND_OPTIONAL | KL_OPERAND_BROADCAST}) != 0 || operand.own_axes > kEveryAxis)
    return "an operand has an unknown flag or axis";
  if (is_first && (operand.flags != 0 || operand.own_axes != 0))
    return "the first operand has the shape of the work, so it can have no flags and no axes of its own";
  if (operand.access != KL_READ && (operand.flags & KL_OPERAND_BROADCAST) != 0)
    return "a written operand cannot be broadcast";
  if (operand.in_place != 0 &&
      (operand.access == KL_READ || uint64_t{operand.in_place} >> operation.operand_count != 0))
    return "in_place is for a written operand, and names other operands by their bits";
  return nullptr;
}

const char* fault_in(const kl_declaration& operation) {
  if (operation.name == nullptr || operation.run == nullptr) return "it needs a name and a CPU kernel";
  if (operation.operands == nullptr || operation.operand_count == 0 || operation.operand_count > kMostDeclaredOperands)
    return "it needs 1 to 32 operands";
  if (operation.options_bytes % 8 != 0 || operation.options_bytes > kLargestStruct)
    return "the size of its options must be a multiple of 8, up to 4096";
  for (const kl_operand_declaration& operand : std::span(operation.operands, operation.operand_count)) {
    if (const char* fault = fault_in(operand, operation)) return fault;
  }
  return nullptr;
}

}  // namespace

void check_declarations(const std::string& path, const kl_addon& addon) {
  for (int64_t index = 0; index < addon.operation_count; ++index) {
    if (const char* fault = fault_in(addon.operations[index]))
      fail(KL_NO_BACKEND, "{} declares its operation {} wrongly: {}", path, index, fault);
  }
}

}  // namespace kernlet
