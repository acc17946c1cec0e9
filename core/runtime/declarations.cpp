#include "core/runtime/declarations.hpp"

#include <algorithm>
#include <span>
#include <vector>

#include "core/base/c_interface.hpp"
#include "core/base/fork.hpp"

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
  if (operation.total_bytes != nullptr) {
    const std::span operands(operation.operands, operation.operand_count);
    if (operands.size() == kMostDeclaredOperands || operands.back().access != KL_WRITE ||
        operands.back().own_axes != kEveryAxis || operands.back().flags != 0 ||
        std::ranges::count(operands, KL_READ, &kl_operand_declaration::access) != std::ssize(operands) - 1)
      return "a sum has up to 30 inputs, and then one output with every axis its own";
  }
  return nullptr;
}

// Of every add-on that the process has opened. A report does not say whose call it is from.
std::vector<decltype(kl_declaration::fault_text)>& fault_texts() {
  return made_once([] { return new std::vector<decltype(kl_declaration::fault_text)>; });
}

}  // namespace

std::string text_of_addon_fault(int32_t cause, uint64_t index) {
  const auto lock = hold_off_forks();
  std::vector<std::string> claims;
  for (const auto text_of : fault_texts()) {
    if (const char* text = text_of(cause)) claims.emplace_back(text);
  }
  if (claims.size() != 1) return formatted("a kernel found a fault of kind {} at element {}", cause, index);
  const size_t mark = claims[0].find('#');
  return mark == std::string::npos ? claims[0] : claims[0].replace(mark, 1, std::to_string(index));
}

void check_declarations(const std::string& path, const kl_addon& addon) {
  for (int64_t index = 0; index < addon.operation_count; ++index) {
    if (const char* fault = fault_in(addon.operations[index]))
      fail(KL_NO_BACKEND, "{} declares its operation {} wrongly: {}", path, index, fault);
    const auto text_of = addon.operations[index].fault_text;
    const auto lock = hold_off_forks();
    if (text_of != nullptr && std::ranges::count(fault_texts(), text_of) == 0) fault_texts().push_back(text_of);
  }
}

}  // namespace kernlet
